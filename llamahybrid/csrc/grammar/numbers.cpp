#include "grammar/numbers.hpp"

#include "grammar/pattern.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace lh::schemas {
namespace {

using Id = Regexes::Id;

constexpr int MAX_PLACES = 24, MAX_EXPONENT = 99, MAX_DIVISOR = 100000000;
constexpr double LONGEST_INTEGER = 1e20;  // 20 digits hold 2^64
constexpr double LONGEST_WITH_POINT = 1e15; // a double holds every integer below it
const std::string INTEGER = R"((0|[1-9]\d{0,19}))";

int compare(const Json & one, const Json & other) {
    const double a = one.get<double>(), b = other.get<double>();
    if (a != b || std::abs(a) < LONGEST_WITH_POINT || !one.is_number_integer() || !other.is_number_integer()) {
        return (a > b) - (a < b);
    }
    const std::string a_digits = one.dump(), b_digits = other.dump();
    const auto a_rank = std::pair(a_digits.size(), a_digits), b_rank = std::pair(b_digits.size(), b_digits);
    return ((a_rank > b_rank) - (a_rank < b_rank)) * (a < 0 ? -1 : 1);
}

bool is_within(const Json & value, const Bound & bound) {
    const int side = compare(value, bound.value);
    return side == 0 ? !bound.exclusive : (side > 0) == bound.is_floor;
}

// The shortest decimal that reads back as this magnitude, with a point.
std::string decimal_of(double magnitude) {
    char text[400] = "0";
    for (int n_places = 0; n_places < 345 && std::strtod(text, nullptr) != magnitude; n_places += n_places < MAX_PLACES ? 1 : 40) {
        std::snprintf(text, sizeof(text), "%.*f", n_places, magnitude);
    }
    const std::string digits = text;
    const size_t point = std::min(digits.find_first_not_of("0123456789"), digits.size()); // the locale chooses its sign
    return digits.substr(0, point) + "." + digits.substr(std::min(digits.find_first_of("0123456789", point), digits.size()));
}

// Decimals without a sign that are above `bound`, or also equal to it.
Id above(Regexes & r, const std::string & bound, bool or_equal) {
    const int point = int(bound.find('.'));
    const Id digit = r.chars({ { '0', '9' } }), any_fraction = r.repeat(r.sequence({ r.literal("."), r.any_text() }), 0, 1);
    Id found = or_equal ? r.any_text() : r.sequence({ r.repeat(r.literal("0"), 0, UNBOUNDED), r.chars({ { '1', '9' } }), r.any_text() });
    for (int at = int(bound.size()) - 1; at >= 0; --at) {
        std::vector<Id> options = { r.sequence({ r.literal(bound.substr(size_t(at), 1)), found }) };
        if (at != point && bound[at] != '9') {
            const Id rest = at < point ? r.sequence({ r.repeat(digit, point - at - 1, point - at - 1), any_fraction }) : r.any_text();
            options.push_back(r.sequence({ r.chars({ { uint32_t(bound[at] + 1), '9' } }), rest }));
        }
        if (or_equal && at >= point && bound.find_first_not_of(".0", size_t(at)) == std::string::npos) {
            options.push_back(r.literal(""));
        }
        found = r.any_of(options);
    }
    return r.any_of({ found, r.sequence({ r.repeat(digit, point + 1, UNBOUNDED), any_fraction }) });
}

// The magnitudes that keep to a bound when they have this sign.
Id magnitudes_within(Regexes & r, const Bound & bound, double sign, bool has_fractions) {
    double value = bound.value.get<double>() * sign;
    const bool is_floor = bound.is_floor == (sign > 0);
    if (value < 0 || value > LONGEST_INTEGER) {
        return is_floor == (value < 0) ? r.any_text() : r.any_of({});
    }
    // A decimal next to an excluded bound would be rounded onto it. And a huge bound was rounded when it was read.
    const bool steps_inwards = value <= LONGEST_WITH_POINT ? bound.exclusive && has_fractions && value > 0 : bound.value.is_number_float();
    if (steps_inwards) {
        value = std::nextafter(value, is_floor ? HUGE_VAL : 0.0);
    }
    r.budget.spend(200);
    const std::string dumped = bound.value.dump();
    const std::string digits = steps_inwards || bound.value.is_number_float() ? decimal_of(std::abs(value)) : dumped.substr(dumped[0] == '-') + ".";
    const bool exclusive = bound.exclusive && !steps_inwards;
    return is_floor ? above(r, digits, !exclusive) : r.negate(above(r, digits, exclusive));
}

// Such as 1e-5, for each power of ten whose every number is within the bounds.
Id with_exponents(Regexes & r, const std::vector<Bound> & bounds, double sign) {
    static const std::vector<Json> powers = [] {
        std::vector<Json> found;
        for (const std::string lead : { "-1e", "1e" }) {
            for (int exponent = -MAX_EXPONENT; exponent <= MAX_EXPONENT + 1; ++exponent) {
                found.push_back(Json::parse(lead + std::to_string(exponent)));
            }
        }
        return found;
    }();
    const auto is_allowed = [&](int exponent) {
        const Json & power = powers[(sign > 0 ? powers.size() / 2 : 0) + size_t(exponent + MAX_EXPONENT)];
        return std::all_of(bounds.begin(), bounds.end(), [&](const Bound & bound) { return is_within(power, bound); });
    };
    r.budget.spend(200 * bounds.size());
    std::vector<Id> exponents;
    for (const int direction : { 1, -1 }) {
        std::vector<Id> tens;
        for (uint32_t ten = 0; ten < 10; ++ten) {
            CharRanges units;
            for (uint32_t unit = 0; unit < 10; ++unit) {
                if (const int exponent = direction * int(ten * 10 + unit); is_allowed(exponent) && is_allowed(exponent + 1)) {
                    units.push_back({ '0' + unit, '0' + unit });
                }
            }
            tens.push_back(r.sequence({ r.repeat(r.chars({ { '0' + ten, '0' + ten } }), ten > 0, 1), r.chars(units) }));
        }
        exponents.push_back(r.sequence({ direction > 0 ? r.repeat(r.literal("+"), 0, 1) : r.literal("-"), r.any_of(tens) }));
    }
    return r.sequence({ parse_pattern(r, R"(^[1-9](\.\d{1,24})?[eE]$)"), r.any_of(exponents) });
}

Id multiples(Regexes & r, double divisor) {
    if (divisor < 1) {
        std::vector<Id> fractions;
        for (double fraction = divisor; fraction < 1; fraction += divisor) {
            fractions.push_back(r.literal(decimal_of(fraction).substr(1)));
        }
        fractions.push_back(r.literal("."));
        return r.sequence({ r.multiples_of(1), r.repeat(r.sequence({ r.any_of(fractions), r.repeat(r.literal("0"), 0, UNBOUNDED) }), 0, 1) });
    }
    int rest = int(divisor); // each remainder is a state, so the zeros at its end are taken apart
    std::string zeros;
    for (; rest % 10 == 0; rest /= 10) {
        zeros += '0';
    }
    return r.sequence({ r.any_of({ r.sequence({ r.multiples_of(rest), r.literal(zeros) }), r.literal("0") }), parse_pattern(r, R"(^(\.0)?$)") });
}

} // namespace

bool is_exact_divisor(double divisor) {
    return divisor >= 1 ? divisor <= MAX_DIVISOR && divisor == std::floor(divisor) : divisor == 0.5 || divisor == 0.25 || divisor == 0.125;
}

bool number_fits(const NumberLimits & limits, const Json & value) {
    const auto divides = [&](const Divisor & divisor) { return (std::fmod(value.get<double>(), divisor.value) == 0) == divisor.wanted; };
    return std::all_of(limits.bounds.begin(), limits.bounds.end(), [&](const Bound & bound) { return is_within(value, bound); }) &&
        std::all_of(limits.divisors.begin(), limits.divisors.end(), divides) &&
        std::none_of(limits.excluded.begin(), limits.excluded.end(), [&](const Json & other) { return compare(value, other) == 0; });
}

Id numbers_within(Regexes & r, unsigned types, const NumberLimits & limits) {
    const bool has_fractions = (types & type::fraction) && limits.n_places > 0;
    const bool has_exponents = types == type::number && limits.divisors.empty() && limits.excluded.empty() && limits.n_places == INT_MAX;
    if (has_exponents && limits.bounds.empty()) { // short of what overflows a double
        return parse_pattern(r, "^-?" + INTEGER + R"((\.\d{1,24})?([eE][-+]?(\d\d?|[01]\d\d|2[0-7]\d))?$)");
    }
    const std::string with_point = R"((0|[1-9]\d{0,14})\.\d{1,)" + std::to_string(std::min(limits.n_places, MAX_PLACES)) + "}";
    std::vector<Id> shared = { parse_pattern(r, "^(" + INTEGER + (has_fractions ? "|" + with_point : "") + ")$") };
    if (!(types & type::integer)) { // with more digits, it could be rounded to an integer
        shared.push_back(parse_pattern(r, R"(^(?=.{0,16}$).*\.0*[1-9])"));
    }
    for (const Divisor & divisor : limits.divisors) {
        shared.push_back(parse_pattern(r, R"(^\d{1,15}(\.\d{1,3})?$)"));
        shared.push_back(divisor.wanted ? multiples(r, divisor.value) : r.all_of({ r.negate(multiples(r, divisor.value)), r.multiples_of(1) }));
    }

    std::vector<Id> signs;
    for (const double sign : { 1.0, -1.0 }) {
        std::vector<Id> conditions = shared;
        conditions.push_back(sign < 0 ? above(r, "0.", false) : r.any_text());
        for (const Bound & bound : limits.bounds) {
            conditions.push_back(magnitudes_within(r, bound, sign, has_fractions));
        }
        for (const Json & value : limits.excluded) {
            conditions.push_back(r.any_of({ magnitudes_within(r, { value, true, true }, sign, has_fractions), magnitudes_within(r, { value, false, true }, sign, has_fractions) }));
        }
        const Id scientific = has_exponents ? with_exponents(r, limits.bounds, sign) : r.any_of({});
        signs.push_back(r.sequence({ r.literal(sign < 0 ? "-" : ""), r.any_of({ r.all_of(conditions), scientific }) }));
    }
    return r.any_of(signs);
}

} // namespace lh::schemas
