#pragma once

// What a schema asks of a value, apart from its alternatives and negations.

#include "grammar/regex.hpp"
#include "json.h"

#include <climits>
#include <memory>
#include <set>

namespace lh::schemas {

using Json = common_json;
using FormulaId = int; // stands for a schema, or for what several ask together
constexpr FormulaId ANYTHING = 0, NOTHING = 1;

namespace type {
constexpr unsigned null = 1, boolean = 2, integer = 4, fraction = 8, string = 16, array = 32, object = 64;
constexpr unsigned number = integer | fraction, all = 127;
} // namespace type

unsigned type_of(const Json & value);

struct Count {
    int least = 0, most = INT_MAX;

    void narrow(Count other);
    bool is_empty() const { return least > most; }
    int limit() const { return most == INT_MAX ? UNBOUNDED : most; }
};

// Values that are neither arrays nor objects.
struct Constants {
    std::vector<Json> list;
    std::set<std::string> keys;

    static std::string key_of(const Json & value); // the same for 1 and 1.0
    void add(const Json & value);
};

struct Bound {
    Json value;
    bool is_floor, exclusive;
};

struct Divisor {
    double value;
    bool wanted; // or the number must be no multiple
};

struct NumberLimits {
    std::vector<Bound> bounds;
    std::vector<Divisor> divisors;
    std::vector<Json> excluded;
    int n_places = INT_MAX; // after the point
};

// A format has two patterns: one for texts that every validator takes, and one for all that any might.
struct Pattern {
    std::string narrowest, widest, path;
};
using PatternPtr = std::shared_ptr<const Pattern>;

struct StringLimits {
    std::vector<std::pair<PatternPtr, bool>> patterns; // false if it must not match
    std::vector<std::string> excluded;
    Count length;
};

struct ArrayLimits {
    std::vector<FormulaId> first_items;
    FormulaId other_items = ANYTHING;
    Count length;
    int n_tuple_items = 0;      // all of which are written, if they can be
    bool invites_others = false; // whether items are written after them
    std::string unique_path;    // of uniqueItems, if it is set

    FormulaId item(size_t index) const { return index < first_items.size() ? first_items[index] : other_items; }
};

// One schema's keywords about properties. They stay together, as additionalProperties sees only its neighbours.
struct PropertyRules {
    std::vector<std::string> order;
    std::map<std::string, FormulaId> listed;
    std::vector<std::pair<PatternPtr, FormulaId>> patterned;
    FormulaId others = ANYTHING, names = ANYTHING;
    bool lists = false, has_others = false; // whether the schema has those keywords
    bool evaluates = true;                  // for unevaluatedProperties; a constant's properties do not count
};

struct Demand {
    bool required = false;
    FormulaId value = ANYTHING;
    size_t rank = 0;
};

struct Member {
    std::string name;
    FormulaId value;
    bool required;
};

struct OtherMembers {
    Regexes::Id names;
    FormulaId value;
};

struct ObjectLimits {
    std::vector<std::shared_ptr<const PropertyRules>> rules;
    std::map<std::string, Demand> demands;
    Count count;

    // What all that comes to. The solver fills these in last.
    std::vector<Member> members;
    std::vector<OtherMembers> others;
    bool limits_names = false;

    Demand & demand(const std::string & name) { return demands.emplace(name, Demand{ false, ANYTHING, demands.size() }).first->second; }
    bool needs(const std::string & name) const { return demands.count(name) && demands.at(name).required; }
};

struct Shape {
    unsigned types = type::all;
    bool names_types = false;
    unsigned hinted_types = 0;                  // those that its keywords are about, which are written if it names none
    std::shared_ptr<const Constants> constants; // if set, the value is one of these
    NumberLimits number;
    StringLimits string;
    ArrayLimits array;
    ObjectLimits object;
    std::vector<FormulaId> rivals; // that the value must not fit; the solver works them in
};

} // namespace lh::schemas
