#include "grammar/solver.hpp"

#include "grammar/limits.hpp"
#include "grammar/numbers.hpp"

#include <algorithm>
#include <iterator>

namespace lh::schemas {
namespace {

using Kind = Formula::Kind;

constexpr int MAX_DEPTH = 256, MAX_DEPTH_OF_GUESSES = 64;

void move_into(Solver::Shapes & all, Solver::Shapes more) {
    all.insert(all.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

} // namespace

Solver::Descent::Descent(int & counter) : depth(counter) {
    if (depth >= MAX_DEPTH) {
        throw BeyondGrammar("its alternatives and references go round in a circle, or are nested too deeply");
    }
    ++depth;
}

Shape Solver::copy_of(const Shape & shape) {
    r_.budget.spend(weight_of(shape));
    return shape;
}

const Solver::Shapes & Solver::shapes(FormulaId id) {
    id = f_.unwrapped(id);
    if (const auto known = solved_.find(id); known != solved_.end()) {
        return known->second;
    }
    const Descent descent(depth_);
    being_solved_.insert(id);
    Shapes found = solve({}, id, !loose_);
    if (found.empty() && f_[id].kind == Kind::schema) { // its author has made a mistake; where it is a hint, it should still be written
        found = solve({}, id, false);
        f_.note(found.empty() ? Problem{ f_[id].path, "cannot be enforced, as no value fits it", "" } :
                                Problem{ f_[id].path, "cannot be enforced, as \"oneOf\" or \"not\" rules out every value that it describes", "use \"anyOf\" for alternatives that overlap" });
        if (found.empty()) {
            found = solve({}, ANYTHING, false);
        }
    }
    for (Shape & shape : found) {
        if (shape.types == type::object) {
            list_members(shape.object, f_[id].kind == Kind::schema ? f_[id].path : "#");
        }
    }
    being_solved_.erase(id);
    return solved_.emplace(id, std::move(found)).first->second;
}

// Negations come last: by then it is known which types and properties would be written, and most change nothing.
Solver::Shapes Solver::solve(const Shape & start, FormulaId id, bool heeds_rivals) {
    Shapes found;
    for (Shape & shape : apply({ copy_of(start) }, id)) {
        if (!shape.names_types && (shape.types & shape.hinted_types)) {
            shape.types &= shape.hinted_types;
        }
        std::vector<FormulaId> rivals;
        rivals.swap(shape.rivals);
        for (Shape & typed : split_by_type(shape)) {
            if (heeds_rivals && !rivals.empty()) {
                move_into(found, without_each(typed, rivals).shapes);
            } else {
                found.push_back(std::move(typed));
            }
        }
    }
    return found;
}

Solver::Shapes Solver::apply(Shapes shapes, FormulaId id) {
    const Descent descent(depth_);
    const Formula & formula = f_[id];
    r_.budget.spend(2 + shapes.size());
    if (shapes.empty()) {
        return shapes;
    }
    Shapes found;
    switch (formula.kind) {
        case Kind::shape:
            for (Shape & shape : shapes) {
                narrow(shape, *formula.shape);
            }
            shapes.erase(std::remove_if(shapes.begin(), shapes.end(), [](const Shape & shape) { return shape.types == 0; }), shapes.end());
            return shapes;
        case Kind::schema:
        case Kind::all_of:
            for (const FormulaId part : formula.parts) {
                shapes = apply(std::move(shapes), part);
            }
            return shapes;
        case Kind::narrowed: { // a tag is required before the alternatives that it tells apart are
            const bool is_tag = f_[formula.parts[0]].kind == Kind::one_of;
            return apply(apply(std::move(shapes), formula.parts[is_tag]), formula.parts[!is_tag]);
        }
        case Kind::any_of:
            for (const FormulaId part : formula.parts) {
                for (const Shape & shape : shapes) {
                    move_into(found, apply({ copy_of(shape) }, part));
                }
            }
            return found;
        case Kind::negation:
            for (Shape & shape : shapes) {
                shape.rivals.push_back(formula.parts[0]);
            }
            return shapes;
        case Kind::one_of:
            return apply_one_of(shapes, id);
        case Kind::sealed:
            return apply_sealed(shapes, formula);
    }
    return found;
}

Solver::Shapes Solver::apply_one_of(const Shapes & shapes, FormulaId id) {
    const std::vector<FormulaId> & parts = f_[id].parts;
    const Tag & tag = tag_of(id);
    Shapes found;
    for (size_t index = 0; index < parts.size(); ++index) {
        for (const Shape & start : shapes) {
            for (Shape & shape : apply({ copy_of(start) }, parts[index])) {
                if (!loose_ && !(tag.exists && (!tag.property || (shape.types == type::object && shape.object.needs(*tag.property))))) {
                    r_.budget.spend(parts.size());
                    shape.rivals.insert(shape.rivals.end(), parts.begin(), parts.begin() + ptrdiff_t(index));
                    shape.rivals.insert(shape.rivals.end(), parts.begin() + ptrdiff_t(index) + 1, parts.end());
                }
                found.push_back(std::move(shape));
            }
        }
    }
    return found;
}

Solver::Shapes Solver::apply_sealed(const Shapes & shapes, const Formula & formula) {
    Shapes found;
    for (Shape & inner : apply(Shapes(1), formula.parts[0])) {
        PropertyRules seal;
        bool evaluates_all = false;
        for (const auto & rules : inner.object.rules) {
            if (!rules->evaluates) {
                continue;
            }
            r_.budget.spend(8 * rules->listed.size());
            evaluates_all |= rules->has_others;
            for (const auto & listed : rules->listed) {
                seal.listed[listed.first] = ANYTHING;
            }
            for (const auto & patterned : rules->patterned) {
                seal.patterned.push_back({ patterned.first, ANYTHING });
            }
        }
        if (!evaluates_all) {
            seal.others = formula.parts[1];
            seal.has_others = true;
            inner.object.rules.push_back(std::make_shared<const PropertyRules>(std::move(seal)));
        }
        for (const Shape & start : shapes) {
            narrow(found.emplace_back(copy_of(start)), inner);
        }
    }
    return found;
}

// Drops objects whose required property can have no value, or a list of conditions on one tag would double at each.
void Solver::narrow(Shape & shape, const Shape & other) {
    const bool had_properties = !shape.object.rules.empty() || !shape.object.demands.empty();
    f_.narrow(shape, other);
    if (!had_properties || !(shape.types & type::object)) {
        return;
    }
    for (const auto & [name, demand] : shape.object.demands) {
        r_.budget.spend(4);
        const auto lists_constants = [&, key = name](const auto & rules) { return rules->listed.count(key) && constants_of(rules->listed.at(key)); };
        if (demand.required && (other.object.demands.count(name) || std::any_of(other.object.rules.begin(), other.object.rules.end(), lists_constants))) {
            const FormulaId value = value_of(shape.object, name);
            if (value == NOTHING || share_no_constant(value, value_of(other.object, name)) || (f_[value].kind == Kind::all_of && seems_empty(value, 0))) {
                shape.types &= shape.names_types ? ~type::object : shape.hinted_types & ~type::object;
                return;
            }
        }
    }
}

Solver::Shapes Solver::split_by_type(const Shape & shape) {
    Shapes found;
    if (shape.constants) {
        auto fitting = std::make_shared<Constants>();
        for (const Json & value : shape.constants->list) {
            if (fits(r_, shape, value, true)) {
                fitting->add(value);
            }
        }
        if (!fitting->list.empty()) {
            Shape & only = found.emplace_back();
            only.types = shape.types & ~(type::array | type::object);
            only.names_types = true;
            only.constants = fitting;
        }
        return found;
    }
    for (const unsigned types : { type::object, type::array, type::string, type::number, type::boolean, type::null }) {
        if (shape.types & types) {
            Shape typed = copy_of(shape);
            typed.types &= types;
            typed.names_types = true;
            if (loose_) {
                typed.string.patterns.clear();
                typed.number = {};
            }
            if (is_possible(typed)) {
                found.push_back(std::move(typed));
            }
        }
    }
    return found;
}

// For a shape of one type, without looking inside it. Limits that take too many states are noted and dropped.
bool Solver::is_possible(Shape & shape) {
    if (shape.types == type::array || shape.types == type::object) {
        return !(shape.types == type::array ? shape.array.length : shape.object.count).is_empty();
    }
    const bool is_string = shape.types == type::string;
    if (is_string && (shape.string.length.is_empty() || (shape.string.patterns.empty() && shape.string.excluded.empty()))) {
        return !shape.string.length.is_empty();
    }
    if (!is_string && !(shape.types & type::number)) {
        return shape.types != 0;
    }
    try {
        const Automaton & texts = r_.automaton(is_string ? strings_within(r_, shape.string) : numbers_within(r_, shape.types, shape.number));
        return !texts.states.empty() && (!is_string || texts.states[0].shortest <= shape.string.length.most);
    } catch (const BeyondGrammar & error) {
        const bool has_pattern = is_string && !shape.string.patterns.empty();
        f_.note_unenforced(has_pattern ? shape.string.patterns[0].first->path : "#", has_pattern ? error.what() : "a \"multipleOf\" or a \"not\" in it is too large");
        shape.string = { {}, {}, shape.string.length };
        shape.number.divisors.clear();
        shape.number.excluded.clear();
        return true;
    }
}

// A guess, which only ever narrows what is written. It looks `n_levels` deep into required properties and items.
bool Solver::seems_empty(FormulaId id, int n_levels) {
    id = f_.unwrapped(id);
    if (being_solved_.count(id) || depth_ > MAX_DEPTH_OF_GUESSES) {
        return false;
    }
    const auto lacks_a_part = [&](const Shape & shape) {
        r_.budget.spend(4 + shape.object.members.size());
        const auto is_lacking = [&](const Member & member) { return member.required && seems_empty(member.value, n_levels - 1); };
        return n_levels > 0 && (shape.types == type::array ? shape.array.length.least > 0 && seems_empty(shape.array.item(0), n_levels - 1) :
                                                              std::any_of(shape.object.members.begin(), shape.object.members.end(), is_lacking));
    };
    const Shapes & found = shapes(id);
    return std::all_of(found.begin(), found.end(), lacks_a_part);
}

// The shapes that every value of a formula has.
void Solver::gather_shapes(FormulaId id, std::vector<const Shape *> & found) {
    const Descent descent(depth_);
    r_.budget.spend(2);
    const Formula & formula = f_[id];
    if (formula.kind == Kind::shape) {
        found.push_back(formula.shape.get());
    } else if (formula.kind == Kind::narrowed || formula.kind == Kind::sealed) {
        gather_shapes(formula.parts[0], found);
    } else if (formula.kind == Kind::schema || formula.kind == Kind::all_of) {
        for (const FormulaId part : formula.parts) {
            gather_shapes(part, found);
        }
    }
}

const Constants * Solver::constants_of(FormulaId id) {
    std::vector<const Shape *> found;
    gather_shapes(id, found);
    const auto listing = std::find_if(found.begin(), found.end(), [](const Shape * shape) { return shape->constants != nullptr; });
    return listing == found.end() ? nullptr : (*listing)->constants.get();
}

bool Solver::share_no_constant(FormulaId one, FormulaId other) {
    const Constants * others = constants_of(other);
    std::vector<const Shape *> found;
    gather_shapes(others ? one : ANYTHING, found);
    return std::any_of(found.begin(), found.end(), [&](const Shape * shape) {
        r_.budget.spend(shape->constants ? 4 * others->keys.size() : 0);
        return shape->constants && std::none_of(others->keys.begin(), others->keys.end(), [&](const std::string & key) { return shape->constants->keys.count(key) > 0; });
    });
}

// Alternatives that share no constant, as themselves or in one property, need not be compared each with each.
const Solver::Tag & Solver::tag_of(FormulaId one_of) {
    if (const auto known = tags_.find(one_of); known != tags_.end()) {
        return known->second;
    }
    const std::vector<FormulaId> & parts = f_[one_of].parts;
    std::map<std::optional<std::string>, std::vector<const Constants *>> candidates;
    for (size_t index = 0; index < parts.size(); ++index) {
        const auto offer = [&](const std::optional<std::string> & property, FormulaId value) {
            r_.budget.spend(8);
            if (const Constants * constants = candidates[property].size() == index ? constants_of(value) : nullptr) {
                candidates[property].push_back(constants);
            }
        };
        offer(std::nullopt, parts[index]);
        std::vector<const Shape *> found;
        gather_shapes(parts[index], found);
        for (const Shape * shape : found) {
            for (const auto & rules : shape->object.rules) {
                for (const auto & listed : rules->listed) {
                    offer(listed.first, listed.second);
                }
            }
        }
    }
    for (const auto & [property, lists] : candidates) {
        std::set<std::string> seen;
        const auto is_new = [&](const Constants * constants) {
            r_.budget.spend(8 * constants->keys.size());
            return std::all_of(constants->keys.begin(), constants->keys.end(), [&](const std::string & key) { return seen.insert(key).second; });
        };
        if (lists.size() == parts.size() && std::all_of(lists.begin(), lists.end(), is_new)) {
            return tags_[one_of] = { true, property };
        }
    }
    return tags_[one_of];
}

} // namespace lh::schemas
