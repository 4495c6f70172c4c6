#pragma once

#include "grammar/shape.hpp"

namespace lh::schemas {

// Whether validators, which divide floats, agree with the digits on what is a multiple of this.
bool is_exact_divisor(double divisor);

bool number_fits(const NumberLimits & limits, const Json & value);

// The ways to write the numbers of these types that keep to their limits, also once they are rounded to doubles.
Regexes::Id numbers_within(Regexes & r, unsigned types, const NumberLimits & limits);

} // namespace lh::schemas
