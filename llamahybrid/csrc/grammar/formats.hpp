#pragma once

#include "grammar/shape.hpp"

namespace lh::schemas {

// Null for a format that is only a label, such as "password" or "int32".
PatternPtr format_pattern(const std::string & name, const std::string & path);

} // namespace lh::schemas
