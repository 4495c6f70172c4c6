#include "grammar/limits.hpp"

#include "grammar/numbers.hpp"
#include "grammar/pattern.hpp"

#include <algorithm>

namespace lh::schemas {
namespace {

Regexes::Id texts_of(Regexes & r, const Pattern & pattern, bool wanted, bool surely) {
    const Regexes::Id matching = wanted == surely ? parse_pattern(r, pattern.narrowest) : parse_pattern(r, pattern.widest, true);
    return wanted ? matching : r.negate(matching);
}

bool string_fits(Regexes & r, const StringLimits & limits, const std::string & text, bool surely) {
    const auto length = std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xC0) != 0x80; });
    const auto obeyed = [&](const auto & pattern) { return r.matches(texts_of(r, *pattern.first, pattern.second, surely), text); };
    return length >= limits.length.least && length <= limits.length.most && std::all_of(limits.patterns.begin(), limits.patterns.end(), obeyed) &&
        std::find(limits.excluded.begin(), limits.excluded.end(), text) == limits.excluded.end();
}

} // namespace

Regexes::Id strings_within(Regexes & r, const StringLimits & limits) {
    std::vector<Regexes::Id> excluded;
    for (const std::string & text : limits.excluded) {
        excluded.push_back(r.literal(text));
    }
    std::vector<Regexes::Id> conditions = { r.any_text(limits.length.least), r.negate(r.any_of(excluded)) };
    for (const auto & [pattern, wanted] : limits.patterns) {
        conditions.push_back(texts_of(r, *pattern, wanted, true));
    }
    return r.all_of(conditions);
}

bool fits(Regexes & r, const Shape & shape, const Json & value, bool surely) {
    r.budget.spend(10 + shape.string.excluded.size() + 4 * (shape.number.excluded.size() + shape.number.bounds.size()));
    if (!(shape.types & type_of(value)) || (shape.constants && !shape.constants->keys.count(Constants::key_of(value)))) {
        return false;
    }
    return value.is_string() ? string_fits(r, shape.string, value.get<std::string>(), surely) : !value.is_number() || number_fits(shape.number, value);
}

} // namespace lh::schemas
