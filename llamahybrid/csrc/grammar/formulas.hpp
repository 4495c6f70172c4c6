#pragma once

// A schema as logic over shapes.

#include "grammar/shape.hpp"

#include <optional>

namespace lh::schemas {

struct Formula {
    enum class Kind {
        shape,
        schema,   // its one part, at `path`
        all_of,
        any_of,
        one_of,
        negation,
        narrowed, // its first part. Values are written to fit the second too, which not every validator asks.
        sealed,   // its first part, and properties that this does not evaluate fit the second
    };
    Kind kind;
    std::vector<FormulaId> parts = {};
    std::shared_ptr<const Shape> shape = {};
    std::string path = {};
};

// Why a grammar lets through more than its schema does.
struct Problem {
    std::string path, what;
    std::string cure = "leave it out"; // empty if the schema is simply wrong
};

class Formulas {
  public:
    Formulas();

    Formula & operator[](FormulaId id) { return formulas_[id]; }
    FormulaId add(Formula formula);
    FormulaId add(Shape shape);
    FormulaId constant(const Json & value);

    // Once the whole schema has been read, these give one id for one meaning.
    FormulaId unwrapped(FormulaId id) const;
    FormulaId both(FormulaId one, FormulaId other);
    FormulaId negation(FormulaId id);

    // Leaves `shape` with the values that `other` has too.
    void narrow(Shape & shape, const Shape & other);

    void note(Problem found);
    void note_unenforced(const std::string & path, const std::string & cause);

    Regexes regexes;
    std::optional<Problem> problem; // the first

  private:
    std::deque<Formula> formulas_;
    std::map<std::set<FormulaId>, FormulaId> conjunctions_;
    std::map<FormulaId, FormulaId> negations_;
};

// The steps that it takes to copy a shape.
size_t weight_of(const Shape & shape);

} // namespace lh::schemas
