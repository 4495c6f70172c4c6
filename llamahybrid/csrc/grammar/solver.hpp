#pragma once

#include "grammar/formulas.hpp"

namespace lh::schemas {

// Turns a formula into alternatives that are each one shape of one type. Every value of such a shape fits the formula,
// unless a problem has been noted. What stands inside an array or an object stays a formula, so recursion is no trouble.
class Solver {
  public:
    using Shapes = std::vector<Shape>;

    // A `loose` one leaves out negations, patterns and the limits of numbers, and reads oneOf as anyOf.
    Solver(Formulas & formulas, bool loose) : f_(formulas), r_(formulas.regexes), loose_(loose) {}

    const Shapes & shapes(FormulaId id);

  private:
    // What is left of a shape without the values of a formula.
    struct Remainder {
        Shapes shapes;
        bool is_whole = false; // whether all that would be written is left
    };
    struct Tag {
        bool exists = false;
        std::optional<std::string> property = {}; // or the alternatives are constants themselves
    };
    struct Descent {
        explicit Descent(int & counter);
        ~Descent() { --depth; }
        int & depth;
    };

    // solver.cpp
    Shapes solve(const Shape & start, FormulaId id, bool heeds_rivals);
    Shapes apply(Shapes shapes, FormulaId id);
    Shapes apply_one_of(const Shapes & shapes, FormulaId id);
    Shapes apply_sealed(const Shapes & shapes, const Formula & formula);
    void narrow(Shape & shape, const Shape & other);
    Shapes split_by_type(const Shape & shape);
    bool is_possible(Shape & shape);
    bool seems_empty(FormulaId id, int n_levels);
    void gather_shapes(FormulaId id, std::vector<const Shape *> & found);
    const Constants * constants_of(FormulaId id);
    bool share_no_constant(FormulaId one, FormulaId other);
    const Tag & tag_of(FormulaId one_of);
    Shape copy_of(const Shape & shape);

    // exclusion.cpp
    Remainder without(const Shape & shape, FormulaId id);
    Remainder without_each(const Shape & shape, const std::vector<FormulaId> & ids);
    Remainder without_shape(const Shape & shape, const Shape & rival);
    Remainder without_scalars(const Shape & shape, const Shape & rival);
    Remainder without_arrays(const Shape & shape, const ArrayLimits & rival);
    Remainder without_objects(const Shape & shape, const ObjectLimits & rival);

    // members.cpp
    FormulaId value_under(const PropertyRules & rules, const std::string & name, bool surely);
    FormulaId value_of(const ObjectLimits & object, const std::string & name);
    std::vector<std::string> names_in(const ObjectLimits & object);
    Regexes::Id names_within(FormulaId names);
    void list_members(ObjectLimits & object, const std::string & path);
    void list_other_members(ObjectLimits & object);

    Formulas & f_;
    Regexes & r_;
    const bool loose_;
    int depth_ = 0;
    std::map<FormulaId, Shapes> solved_;
    std::set<FormulaId> being_solved_;
    std::map<FormulaId, Tag> tags_;
    std::map<FormulaId, Regexes::Id> allowed_names_;
};

} // namespace lh::schemas
