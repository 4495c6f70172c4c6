#pragma once

#include "grammar/formulas.hpp"
#include "grammar/rules.hpp"

namespace lh::schemas {

// A schema and each of its parts, as GBNF for JSON.
struct CompiledSchema {
    struct Value {
        std::vector<Shape> shapes;            // alternatives, none of which leads to a value that cannot be written
        std::vector<std::string> shape_rules; // GBNF for each
        std::string rule;                     // for any of them
        int n_uses = 0;
    };

    FormulaId root = ANYTHING;
    std::map<FormulaId, Value> values;
    GbnfRules rules;
    std::optional<Problem> problem; // without one, all that the rules let through fits the schema
};

// Throws BeyondGrammar if the schema is past the limits even as a hint. Agents send the same schemas with every request, so recent results are kept.
std::shared_ptr<const CompiledSchema> compile(const Json & schema);

} // namespace lh::schemas
