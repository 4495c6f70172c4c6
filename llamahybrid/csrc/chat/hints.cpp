#include "chat/hints.hpp"

#include "chat/fields.hpp"
#include "json-schema-to-grammar.h"

namespace lh {
namespace {

bool has_grammar(const Json & schema) {
    try {
        json_schema_to_grammar(common_chat_schema_from_json(schema));
        return true;
    } catch (const std::exception &) {
        return false;
    }
}

Json loosened(const Json & schema) {
    Json frame = { { "type", "object" } };
    for (const char * key : { "$defs", "definitions" }) {
        if (field(schema, key).is_object()) {
            frame[key] = schema.at(key);
        }
    }
    if (!field(schema, "properties").is_object()) {
        return frame;
    }
    Json properties = Json::object();
    for (const auto & entry : schema.at("properties").items()) {
        const auto is_usable = [&](const Json & property) {
            Json alone = frame;
            alone["properties"][entry.key()] = property;
            return has_grammar(alone);
        };
        const Json type = { { "type", field(entry.value(), "type") } };
        properties[entry.key()] = is_usable(entry.value()) ? entry.value() : is_usable(type) ? type : Json::object();
    }
    frame["properties"] = properties;
    if (field(schema, "required").is_array()) {
        frame["required"] = schema.at("required");
    }
    if (schema.contains("additionalProperties")) {
        frame["additionalProperties"] = schema.at("additionalProperties") != false;
    }
    return frame;
}

} // namespace

bool loosen_schemas(std::vector<common_chat_tool> & tools) {
    bool changed = false;
    for (common_chat_tool & tool : tools) {
        if (const Json schema = Json::parse(tool.parameters); !has_grammar(schema)) {
            tool.parameters = loosened(schema).dump();
            changed = true;
        }
    }
    return changed;
}

} // namespace lh
