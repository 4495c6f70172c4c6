#include "grammar/shape.hpp"

#include <algorithm>
#include <cmath>

namespace lh::schemas {

unsigned type_of(const Json & value) {
    if (value.is_number()) {
        return std::floor(value.get<double>()) == value.get<double>() ? type::integer : type::fraction;
    }
    return value.is_null() ? type::null : value.is_boolean() ? type::boolean : value.is_string() ? type::string : value.is_array() ? type::array : type::object;
}

void Count::narrow(Count other) {
    least = std::max(least, other.least);
    most = std::min(most, other.most);
}

std::string Constants::key_of(const Json & value) {
    if (value.is_string()) {
        return "\"" + value.get<std::string>();
    }
    const bool is_whole = value.is_number_float() && type_of(value) == type::integer && std::abs(value.get<double>()) < 9e18;
    return is_whole ? std::to_string(static_cast<long long>(value.get<double>())) : value.dump();
}

void Constants::add(const Json & value) {
    if (keys.insert(key_of(value)).second) {
        list.push_back(value);
    }
}

} // namespace lh::schemas
