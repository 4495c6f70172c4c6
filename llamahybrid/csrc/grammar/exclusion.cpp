// Taking the values of one formula out of a shape, for "oneOf", "not" and "if". Each way to break the formula gives
// a narrower shape. A way that is left out only means that fewer values can be written.
#include "grammar/solver.hpp"

#include "grammar/limits.hpp"

#include <algorithm>
#include <functional>
#include <iterator>

namespace lh::schemas {
namespace {

using Kind = Formula::Kind;

constexpr int N_LEVELS_COMPARED = 2;

// The counts below a range and above it, where there are any.
std::vector<Count> outside(Count count) {
    std::vector<Count> found;
    if (count.least > 0) {
        found.push_back({ 0, count.least - 1 });
    }
    if (count.most < INT_MAX) {
        found.push_back({ count.most + 1, INT_MAX });
    }
    return found;
}

bool are_apart(Count one, Count other) {
    one.narrow(other);
    return one.is_empty();
}

} // namespace

Solver::Remainder Solver::without_each(const Shape & shape, const std::vector<FormulaId> & ids) {
    Remainder left = { { copy_of(shape) }, true };
    for (const FormulaId id : ids) {
        Shapes next;
        for (const Shape & each : left.shapes) {
            Remainder found = without(each, id);
            left.is_whole &= found.is_whole;
            std::move(found.shapes.begin(), found.shapes.end(), std::back_inserter(next));
        }
        left.shapes = std::move(next);
    }
    return left;
}

Solver::Remainder Solver::without(const Shape & shape, FormulaId id) {
    const Descent descent(depth_);
    r_.budget.spend(4);
    const Formula & formula = f_[id];
    Remainder left;
    switch (formula.kind) {
        case Kind::shape:
            return without_shape(shape, *formula.shape);
        case Kind::schema:
        case Kind::narrowed:
        case Kind::sealed:
            return without(shape, formula.parts[0]);
        case Kind::any_of:
        case Kind::one_of:
            return without_each(shape, formula.parts);
        case Kind::negation:
            return { solve(shape, formula.parts[0], true) };
        case Kind::all_of:
            for (const FormulaId part : formula.parts) {
                Remainder found = without(shape, part);
                if (found.is_whole) {
                    return found;
                }
                std::move(found.shapes.begin(), found.shapes.end(), std::back_inserter(left.shapes));
            }
    }
    return left;
}

Solver::Remainder Solver::without_shape(const Shape & shape, const Shape & rival) {
    if (!(shape.types & rival.types)) {
        return { { copy_of(shape) }, true };
    }
    if (shape.types == type::array || shape.types == type::object) {
        return shape.types == type::array ? without_arrays(shape, rival.array) : without_objects(shape, rival.object);
    }
    if (!shape.constants && shape.types != type::boolean && shape.types != type::null) {
        return without_scalars(shape, rival);
    }
    const std::vector<Json> of_type = shape.types == type::null ? std::vector<Json>(1) : std::vector<Json>{ Json(true), Json(false) };
    const std::vector<Json> & values = shape.constants ? shape.constants->list : of_type;
    auto kept = std::make_shared<Constants>();
    for (const Json & value : values) {
        if (!fits(r_, rival, value, false)) {
            kept->add(value);
        }
    }
    Remainder left = { {}, kept->list.size() == values.size() };
    if (!kept->list.empty()) {
        left.shapes.push_back(copy_of(shape));
        left.shapes[0].constants = left.is_whole ? shape.constants : kept;
    }
    return left;
}

Solver::Remainder Solver::without_scalars(const Shape & shape, const Shape & rival) {
    Remainder left;
    // `limit(shape, true)` makes a shape keep to one of the rival's limits, and `limit(shape, false)` break it.
    const auto break_limit = [&](const std::function<void(Shape &, bool)> & limit) {
        if (left.is_whole) {
            return;
        }
        Shape keeping = copy_of(shape), breaking = copy_of(shape);
        limit(keeping, true);
        limit(breaking, false);
        if (is_possible(breaking)) {
            if (!is_possible(keeping)) {
                left = { {}, true };
            }
            left.shapes.push_back(std::move(breaking));
        }
    };
    const bool is_string = shape.types == type::string;
    if (rival.constants) { // an enum's shape has no other limit
        break_limit([&](Shape & limited, bool keeps) {
            for (const Json & value : rival.constants->list) {
                if (!keeps && is_string && value.is_string()) {
                    limited.string.excluded.push_back(value.get<std::string>());
                } else if (!keeps && !is_string && value.is_number()) {
                    limited.number.excluded.push_back(value);
                }
            }
        });
    } else if (is_string) {
        for (const Count length : outside(rival.string.length)) {
            break_limit([&](Shape & limited, bool keeps) { limited.string.length.narrow(keeps ? outside(length)[0] : length); });
        }
        for (const auto & pattern : rival.string.patterns) {
            break_limit([&](Shape & limited, bool keeps) { limited.string.patterns.push_back({ pattern.first, keeps }); });
        }
    } else {
        if (shape.types & ~rival.types) {
            break_limit([&](Shape & limited, bool keeps) { limited.types &= keeps ? rival.types : ~rival.types; });
        }
        for (const Bound & bound : rival.number.bounds) {
            break_limit([&](Shape & limited, bool keeps) { limited.number.bounds.push_back({ bound.value, bound.is_floor == keeps, bound.exclusive == keeps }); });
        }
        for (const Divisor & divisor : rival.number.divisors) {
            break_limit([&](Shape & limited, bool keeps) { limited.number.divisors.push_back({ divisor.value, keeps }); });
        }
    }
    return left;
}

Solver::Remainder Solver::without_arrays(const Shape & shape, const ArrayLimits & rival) {
    const ArrayLimits & array = shape.array;
    if (are_apart(array.length, rival.length)) {
        return { { copy_of(shape) }, true };
    }
    Remainder left;
    for (const Count length : outside(rival.length)) {
        if (!are_apart(array.length, length)) {
            left.shapes.emplace_back(copy_of(shape)).array.length.narrow(length);
        }
    }
    const int n_compared = std::min(array.length.most, std::max(int(array.first_items.size()), int(rival.first_items.size()) + 1));
    for (int index = 0; index < n_compared; ++index) {
        const FormulaId item = array.item(size_t(index)), wrong = f_.both(item, f_.negation(rival.item(size_t(index))));
        if (seems_empty(wrong, N_LEVELS_COMPARED)) {
            continue;
        }
        Shape way = copy_of(shape);
        way.array.first_items.resize(std::max(array.first_items.size(), size_t(index) + 1), array.other_items);
        way.array.first_items[index] = wrong;
        way.array.length.narrow({ index + 1, INT_MAX });
        if (index < array.length.least && seems_empty(f_.both(item, rival.item(size_t(index))), N_LEVELS_COMPARED)) {
            return { { way }, true };
        }
        left.shapes.push_back(std::move(way));
    }
    return left;
}

Solver::Remainder Solver::without_objects(const Shape & shape, const ObjectLimits & rival) {
    const ObjectLimits & object = shape.object;
    const auto with = [&](const std::string & name, bool required, FormulaId value) {
        Shape way = copy_of(shape);
        Demand & demand = way.object.demand(name);
        demand.required |= required;
        demand.value = f_.both(demand.value, value);
        return way;
    };
    if (are_apart(object.count, rival.count)) {
        return { { copy_of(shape) }, true };
    }

    std::vector<std::string> may_be_absent;
    for (const auto & demand : rival.demands) {
        const std::string & name = demand.first;
        r_.budget.spend(4);
        if (demand.second.required && !object.needs(name)) {
            const bool is_listed = std::any_of(object.rules.begin(), object.rules.end(), [&](const auto & rules) { return rules->listed.count(name) > 0; });
            if (!is_listed || value_of(object, name) == NOTHING) {
                return { { with(name, false, NOTHING) }, true };
            }
            may_be_absent.push_back(name);
        }
    }

    // Only the shape's own properties get values that the rival refuses. Another would be valid, and surprise everyone.
    const std::vector<std::string> names = names_in(object);
    std::vector<std::pair<std::string, FormulaId>> asked;
    for (const std::string & name : names) {
        FormulaId value = rival.demands.count(name) ? rival.demands.at(name).value : ANYTHING;
        for (const auto & rules : rival.rules) {
            value = f_.both(value, value_under(*rules, name, false));
        }
        if (value != ANYTHING) {
            asked.push_back({ name, value });
        }
    }
    std::stable_partition(asked.begin(), asked.end(), [&](const auto & each) { return constants_of(each.second) != nullptr; }); // tags decide soonest
    for (const auto & [name, value] : asked) {
        if (object.needs(name) && share_no_constant(value_of(object, name), value)) {
            return { { copy_of(shape) }, true };
        }
        if (object.needs(name) && seems_empty(f_.both(value_of(object, name), value), N_LEVELS_COMPARED)) {
            return { { with(name, true, f_.negation(value)) }, true };
        }
    }

    Remainder left;
    for (const std::string & name : may_be_absent) {
        left.shapes.push_back(with(name, false, NOTHING));
    }
    for (const auto & [name, value] : asked) {
        if (!seems_empty(f_.both(value_of(object, name), f_.negation(value)), N_LEVELS_COMPARED)) {
            left.shapes.push_back(with(name, true, f_.negation(value)));
        }
    }
    for (const Count count : outside(rival.count)) {
        if (!are_apart(object.count, count)) {
            left.shapes.emplace_back(copy_of(shape)).object.count.narrow(count);
        }
    }
    for (const auto & rules : rival.rules) {
        if (names.empty() && rules->patterned.empty() && f_.unwrapped(rules->others) != ANYTHING && object.count.most > 0) { // a map, of values that it refuses
            PropertyRules refused;
            r_.budget.spend(8 * rules->listed.size());
            Shape & way = left.shapes.emplace_back(copy_of(shape));
            for (const auto & listed : rules->listed) {
                way.object.demand(listed.first).value = NOTHING;
            }
            refused.others = f_.negation(rules->others);
            way.object.rules.push_back(std::make_shared<const PropertyRules>(std::move(refused)));
            way.object.count.narrow({ 1, INT_MAX });
        }
    }
    return left;
}

} // namespace lh::schemas
