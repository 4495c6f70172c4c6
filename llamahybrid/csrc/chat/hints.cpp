#include "chat/hints.hpp"

#include "chat/fields.hpp"
#include "json-schema.h"

namespace lh {
namespace {

bool has_grammar(const Json & schema) {
    try {
        common_chat_schema_from_json(schema);
        return true;
    } catch (const std::exception &) {
        return false;
    }
}

// Programs write one for a list of choices that happens to be empty.
void drop_empty_enums(Json & json) {
    if (field(json, "enum") == Json::array()) {
        json.erase("enum");
    }
    if (json.is_object() || json.is_array()) {
        for (Json & child : json) {
            drop_empty_enums(child);
        }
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
        const Json given = Json::parse(tool.parameters);
        Json schema = given;
        drop_empty_enums(schema);
        if (!has_grammar(schema)) {
            schema = loosened(schema);
        }
        if (schema != given) {
            tool.parameters = schema.dump();
            changed = true;
        }
    }
    return changed;
}

} // namespace lh
