#pragma once

#include "grammar/regex.hpp"

namespace lh {

// The texts in which a JSON schema's `pattern` finds a match with every usual regex engine, so that
// \d, \w and \s are ASCII's; or, if `widest`, with any of them.
Regexes::Id parse_pattern(Regexes & regexes, const std::string & pattern, bool widest = false);

} // namespace lh
