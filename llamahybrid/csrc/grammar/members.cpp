// Which properties an object may have, and what each must be, under all the schemas that apply to it.
#include "grammar/solver.hpp"

#include "grammar/limits.hpp"
#include "grammar/pattern.hpp"

#include <algorithm>

namespace lh::schemas {

// Where regex engines differ on a name, `surely` gives what satisfies all of them, and otherwise what all of them ask.
FormulaId Solver::value_under(const PropertyRules & rules, const std::string & name, bool surely) {
    r_.budget.spend(4);
    const auto listed = rules.listed.find(name);
    bool is_other = listed == rules.listed.end();
    FormulaId value = is_other ? ANYTHING : listed->second;
    for (const auto & [pattern, patterned] : rules.patterned) {
        if (r_.matches(parse_pattern(r_, pattern->widest, surely), name)) {
            value = f_.both(value, patterned);
        }
        is_other = is_other && !r_.matches(parse_pattern(r_, pattern->widest, !surely), name);
    }
    return f_.both(value, is_other ? rules.others : ANYTHING);
}

FormulaId Solver::value_of(const ObjectLimits & object, const std::string & name) {
    FormulaId value = ANYTHING;
    for (const auto & rules : object.rules) {
        value = f_.both(value, value_under(*rules, name, true));
        if (rules->names != ANYTHING && !r_.matches(names_within(rules->names), name)) {
            return NOTHING;
        }
    }
    return f_.both(value, object.demands.count(name) ? object.demands.at(name).value : ANYTHING);
}

// Those that are listed, in their order, and then those that are only required.
std::vector<std::string> Solver::names_in(const ObjectLimits & object) {
    std::vector<std::string> names;
    std::set<std::string> seen;
    const auto add = [&](const std::string & name) {
        r_.budget.spend(8);
        if (seen.insert(name).second) {
            names.push_back(name);
        }
    };
    for (const auto & rules : object.rules) {
        std::for_each(rules->order.begin(), rules->order.end(), add);
    }
    std::set<std::pair<size_t, std::string>> required;
    for (const auto & [name, demand] : object.demands) {
        if (demand.required && !seen.count(name)) {
            required.emplace(demand.rank, name);
        }
    }
    for (const auto & ranked : required) {
        add(ranked.second);
    }
    return names;
}

Regexes::Id Solver::names_within(FormulaId names) {
    if (const auto known = allowed_names_.find(names); known != allowed_names_.end()) {
        return known->second;
    }
    Shape text;
    text.types = type::string;
    std::vector<Regexes::Id> options;
    for (const Shape & shape : solve(text, names, !loose_)) {
        if (!shape.constants) {
            options.push_back(r_.all_of({ strings_within(r_, shape.string), r_.any_text(0, shape.string.length.limit()) }));
            continue;
        }
        for (const Json & name : shape.constants->list) {
            options.push_back(r_.literal(name.get<std::string>()));
        }
    }
    return allowed_names_[names] = r_.any_of(options);
}

void Solver::list_members(ObjectLimits & object, const std::string & path) {
    int n_required = 0;
    for (const std::string & name : names_in(object)) {
        object.members.push_back({ name, value_of(object, name), object.needs(name) });
        n_required += object.members.back().required;
    }
    try {
        list_other_members(object);
    } catch (const BeyondGrammar &) {
        f_.note_unenforced(path, "the names of its further properties take too many rules");
        object.others.clear();
    }
    if (!object.others.empty() && object.count.least > n_required + 1) {
        f_.note_unenforced(path + "/minProperties", "a grammar cannot keep free names from repeating");
        object.count.least = n_required + 1;
    }
}

// A schema that lists properties, and is silent about others, gets no others.
void Solver::list_other_members(ObjectLimits & object) {
    const auto any_rules = [&](auto holds) { return std::any_of(object.rules.begin(), object.rules.end(), [&](const auto & rules) { return holds(*rules); }); };
    const bool invites_others = any_rules([](const PropertyRules & rules) { return rules.has_others; }) || !any_rules([](const PropertyRules & rules) { return rules.lists; });
    struct Group {
        OtherMembers members;
        bool is_invited, is_patterned; // the latter, under the rules at hand
    };
    std::vector<Group> groups = { { { r_.any_text(), ANYTHING }, invites_others, false } };
    for (const auto & rules : object.rules) {
        for (const auto & [pattern, value] : rules->patterned) {
            const Regexes::Id inside = parse_pattern(r_, pattern->narrowest), outside = r_.negate(parse_pattern(r_, pattern->widest, true));
            std::vector<Group> parts;
            for (const Group & group : groups) {
                for (const Group & part : { Group{ { r_.all_of({ group.members.names, inside }), f_.both(group.members.value, value) }, true, true },
                                            Group{ { r_.all_of({ group.members.names, outside }), group.members.value }, group.is_invited, group.is_patterned } }) {
                    if (!r_.automaton(part.members.names).states.empty()) {
                        parts.push_back(part);
                    }
                }
            }
            groups = std::move(parts);
        }
        const Regexes::Id names = rules->names == ANYTHING ? r_.any_text() : names_within(rules->names);
        object.limits_names |= names != r_.any_text() || !rules->patterned.empty();
        for (Group & group : groups) {
            group.members = { r_.all_of({ group.members.names, names }), f_.both(group.members.value, group.is_patterned ? ANYTHING : rules->others) };
            group.is_patterned = false;
        }
    }
    groups.erase(std::remove_if(groups.begin(), groups.end(), [](const Group & group) { return !group.is_invited || group.members.value == NOTHING; }), groups.end());
    if (groups.empty()) {
        return;
    }

    std::vector<Regexes::Id> taken;
    for (const Member & member : object.members) {
        taken.push_back(r_.literal(member.name));
    }
    for (const auto & demand : object.demands) {
        taken.push_back(r_.literal(demand.first));
        object.limits_names |= !demand.second.required;
    }
    for (const Group & group : groups) {
        if (const Regexes::Id names = r_.all_of({ group.members.names, r_.negate(r_.any_of(taken)) }); !r_.automaton(names).states.empty()) {
            object.others.push_back({ names, group.members.value });
        }
    }
}

} // namespace lh::schemas
