#pragma once

#include "json-schema.h"

#include <set>

namespace lh {

// What a value may be, without the references and unions around it.
class Alternatives {
  public:
    std::vector<common_json> constants; // none is an array or an object
    std::vector<const common_chat_schema *> shapes;

    Alternatives() = default;
    explicit Alternatives(const common_chat_schema & schema) { add(schema); }

    void add(const common_chat_schema & first) {
        for (std::vector<const common_chat_schema *> open = { &first }; !open.empty();) {
            const common_chat_schema * schema = open.back();
            open.pop_back();
            if (!schema || !seen_.insert(schema).second) {
                continue;
            }
            if (const auto * ref = dynamic_cast<const common_chat_schema_ref *>(schema)) {
                open.push_back(ref->target);
            } else if (const auto * any = dynamic_cast<const common_chat_schema_any_of *>(schema)) {
                for (auto child = any->children.rbegin(); child != any->children.rend(); ++child) {
                    open.push_back(child->get());
                }
            } else if (const auto * listed = dynamic_cast<const common_chat_schema_enum *>(schema)) {
                constants.insert(constants.end(), listed->values.begin(), listed->values.end());
            } else if (const auto * constant = dynamic_cast<const common_chat_schema_const *>(schema)) {
                constants.push_back(constant->value);
            } else {
                shapes.push_back(schema);
            }
        }
    }

  private:
    std::set<const common_chat_schema *> seen_;
};

} // namespace lh
