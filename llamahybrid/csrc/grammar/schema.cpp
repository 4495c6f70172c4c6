#include "grammar/schema.hpp"

#include "grammar/values.hpp"

namespace lh {
namespace {

const std::string OR_A_HINT = ", or give \"strict\": false";

std::shared_ptr<const schemas::CompiledSchema> checked(const common_json & schema, const std::string & field, const std::string & other_cure) {
    std::shared_ptr<const schemas::CompiledSchema> compiled;
    try {
        compiled = schemas::compile(schema);
    } catch (const BeyondGrammar & error) {
        throw std::invalid_argument(field + " cannot be enforced, as " + error.what());
    }
    if (const auto & problem = compiled->problem) {
        throw std::invalid_argument(field + " at " + problem->path + " " + problem->what + (problem->cure.empty() ? "" : "; " + problem->cure + other_cure));
    }
    return compiled;
}

} // namespace

void check_schema(const common_json & schema, const std::string & field) {
    checked(schema, field, OR_A_HINT);
}

void check_tool_schema(const common_json & schema, const std::string & field) {
    if (!has_plain_root(*checked(schema, field, OR_A_HINT), schema)) {
        throw std::invalid_argument(field + " cannot be enforced, as it limits the names, the number or the combinations of its parameters; put them in one parameter that is an object" + OR_A_HINT);
    }
}

void check_bare_schema(const common_json & schema, const std::string & field) {
    checked(schema, field, "");
}

} // namespace lh
