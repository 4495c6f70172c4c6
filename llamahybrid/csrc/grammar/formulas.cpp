#include "grammar/formulas.hpp"

#include <algorithm>

namespace lh::schemas {
namespace {

constexpr int MAX_REFERENCES_FOLLOWED = 64; // they may go round in a circle

template <typename Item> void append(std::vector<Item> & list, const std::vector<Item> & more) {
    list.insert(list.end(), more.begin(), more.end());
}

} // namespace

size_t weight_of(const Shape & shape) {
    return 40 + 6 * shape.object.demands.size() + shape.object.rules.size() + (shape.rivals.size() + shape.array.first_items.size()) / 8 +
        2 * (shape.string.patterns.size() + shape.string.excluded.size() + shape.number.bounds.size() + shape.number.excluded.size());
}

Formulas::Formulas() : formulas_{ Formula{ Formula::Kind::all_of }, Formula{ Formula::Kind::any_of } } {}

FormulaId Formulas::add(Formula formula) {
    regexes.budget.spend(10 + formula.parts.size() + formula.path.size() / 32);
    formulas_.push_back(std::move(formula));
    return FormulaId(formulas_.size() - 1);
}

FormulaId Formulas::add(Shape shape) {
    regexes.budget.spend(weight_of(shape));
    return add(Formula{ Formula::Kind::shape, {}, std::make_shared<const Shape>(std::move(shape)) });
}

FormulaId Formulas::constant(const Json & value) {
    Shape shape;
    shape.types = type_of(value);
    shape.names_types = true;
    if (value.is_array()) {
        for (const Json & item : value) {
            shape.array.first_items.push_back(constant(item));
        }
        shape.array.length = { int(value.size()), int(value.size()) };
    } else if (value.is_object()) {
        PropertyRules rules;
        for (const auto & [name, member] : value.items()) {
            rules.order.push_back(name);
            rules.listed[name] = constant(member);
            shape.object.demand(name).required = true;
        }
        rules.others = NOTHING;
        rules.evaluates = false;
        shape.object.rules.push_back(std::make_shared<const PropertyRules>(std::move(rules)));
    } else {
        auto constants = std::make_shared<Constants>();
        constants->add(value);
        shape.constants = constants;
    }
    return add(std::move(shape));
}

FormulaId Formulas::unwrapped(FormulaId id) const {
    for (int count = 0; count < MAX_REFERENCES_FOLLOWED && formulas_[id].kind == Formula::Kind::schema; ++count) {
        const FormulaId inner = formulas_[id].parts[0];
        if (inner != ANYTHING && inner != NOTHING && formulas_[inner].kind != Formula::Kind::schema) {
            break;
        }
        id = inner;
    }
    return id;
}

FormulaId Formulas::both(FormulaId one, FormulaId other) {
    one = unwrapped(one);
    other = unwrapped(other);
    if (one == ANYTHING || other == ANYTHING || one == other) {
        return one == ANYTHING ? other : one;
    }
    std::set<FormulaId> key;
    std::vector<FormulaId> parts; // in their order, which is that of the properties
    for (const FormulaId id : { one, other }) {
        for (const FormulaId part : formulas_[id].kind == Formula::Kind::all_of ? formulas_[id].parts : std::vector<FormulaId>{ id }) {
            if (key.insert(part).second) {
                parts.push_back(part);
            }
        }
    }
    regexes.budget.spend(10 + 4 * parts.size());
    const auto is_contradicted = [&](FormulaId part) { return formulas_[part].kind == Formula::Kind::negation && key.count(formulas_[part].parts[0]); };
    if (key.count(NOTHING) || std::any_of(parts.begin(), parts.end(), is_contradicted)) {
        return NOTHING;
    }
    const auto known = conjunctions_.find(key);
    return known != conjunctions_.end() ? known->second : conjunctions_[key] = add(Formula{ Formula::Kind::all_of, parts });
}

FormulaId Formulas::negation(FormulaId id) {
    id = unwrapped(id);
    if (id == ANYTHING || id == NOTHING) {
        return id == ANYTHING ? NOTHING : ANYTHING;
    }
    const auto known = negations_.find(id);
    return known != negations_.end() ? known->second : negations_[id] = add(Formula{ Formula::Kind::negation, { id } });
}

void Formulas::narrow(Shape & shape, const Shape & other) {
    regexes.budget.spend(weight_of(other));
    shape.types &= other.types;
    shape.names_types |= other.names_types;
    shape.hinted_types |= other.hinted_types;
    append(shape.rivals, other.rivals);
    if (shape.constants && other.constants) {
        const bool is_shorter = shape.constants->list.size() < other.constants->list.size();
        const Constants & few = is_shorter ? *shape.constants : *other.constants, & many = is_shorter ? *other.constants : *shape.constants;
        regexes.budget.spend(12 * few.list.size());
        auto shared = std::make_shared<Constants>();
        for (const Json & value : few.list) {
            if (many.keys.count(Constants::key_of(value))) {
                shared->add(value);
            }
        }
        shape.types = shared->list.empty() ? 0 : shape.types;
        shape.constants = shared;
    } else if (other.constants) {
        shape.constants = other.constants;
    }

    append(shape.number.bounds, other.number.bounds);
    append(shape.number.divisors, other.number.divisors);
    append(shape.number.excluded, other.number.excluded);
    shape.number.n_places = std::min(shape.number.n_places, other.number.n_places);

    append(shape.string.patterns, other.string.patterns);
    append(shape.string.excluded, other.string.excluded);
    shape.string.length.narrow(other.string.length);

    ArrayLimits & array = shape.array;
    array.first_items.resize(std::max(array.first_items.size(), other.array.first_items.size()), array.other_items);
    for (size_t index = 0; index < array.first_items.size(); ++index) {
        array.first_items[index] = both(array.first_items[index], other.array.item(index));
    }
    array.other_items = both(array.other_items, other.array.other_items);
    array.length.narrow(other.array.length);
    array.n_tuple_items = std::max(array.n_tuple_items, other.array.n_tuple_items);
    array.invites_others |= other.array.invites_others;
    array.unique_path = array.unique_path.empty() ? other.array.unique_path : array.unique_path;

    append(shape.object.rules, other.object.rules);
    shape.object.count.narrow(other.object.count);
    const size_t n_before = shape.object.demands.size();
    for (const auto & [name, demand] : other.object.demands) {
        Demand & merged = shape.object.demands.emplace(name, Demand{ false, ANYTHING, n_before + demand.rank }).first->second;
        merged.required |= demand.required;
        merged.value = both(merged.value, demand.value);
    }
}

void Formulas::note(Problem found) {
    if (!problem) {
        problem = std::move(found);
    }
}

void Formulas::note_unenforced(const std::string & path, const std::string & cause) {
    note({ path, "cannot be enforced" + (cause.empty() ? "" : ", as " + cause) });
}

} // namespace lh::schemas
