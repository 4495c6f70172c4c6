#pragma once

// The values that keep to a shape's limits.

#include "grammar/shape.hpp"

namespace lh::schemas {

// The texts that keep to these limits, but for the greatest length.
Regexes::Id strings_within(Regexes & r, const StringLimits & limits);

// Whether a constant fits. Where validators differ, `surely` asks whether it does for all of them, or else for any.
bool fits(Regexes & r, const Shape & shape, const Json & value, bool surely);

} // namespace lh::schemas
