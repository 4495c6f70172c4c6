#include "chat/shown_schema.hpp"

#include "chat/fields.hpp"

namespace lh {
namespace {

std::string text_of(const Json & message) {
    const Json & content = message.at("content");
    if (content.is_string()) {
        return content.get<std::string>();
    }
    std::string text;
    for (const Json & part : content) {
        text += field(part, "text").is_string() ? part.at("text").get<std::string>() : "";
    }
    return text;
}

// Only by its outline: a mistake moves the message, and costs no more than a prefill.
bool looks_like(const Json & reply, const Json & schema) {
    const Json & type = field(schema, "type");
    if (reply.is_discarded() || (type == "object" && !reply.is_object()) || (type == "array" && !reply.is_array())) {
        return false;
    }
    const Json & properties = field(schema, "properties");
    if (!reply.is_object() || !properties.is_object()) {
        return true;
    }
    for (const Json & key : field(schema, "required")) {
        if (key.is_string() && !reply.contains(key.get<std::string>())) {
            return false;
        }
    }
    const std::vector<std::string> keys = keys_of(reply);
    return keys.empty() || properties.empty() || std::any_of(keys.begin(), keys.end(), [&](const std::string & key) { return properties.contains(key); });
}

size_t place_for(const Json & messages, const Json & schema) {
    size_t place = 0;
    for (size_t index = messages.size(); index-- > 0;) {
        const Json & message = messages.at(index);
        const bool is_answer = message.at("role") == "assistant" && field(message, "tool_calls").empty();
        if (place && is_answer && !looks_like(Json::parse_no_throw(text_of(message)), schema)) {
            break;
        }
        if (message.at("role") == "user" && (index + 1 == messages.size() || messages.at(index + 1).at("role") != "user")) {
            place = index + 1;
        }
    }
    if (!place) { // nobody has asked anything
        while (place < messages.size() && messages.at(place).at("role") != "assistant") {
            ++place;
        }
    }
    return place;
}

} // namespace

void show_schema(Json & body) {
    const Json & format = field(body, "response_format");
    const Json & described = format.contains("json_schema") ? format.at("json_schema") : format;
    const Json & schema = field(described, "schema");
    if (field(format, "type") != "json_schema" || !schema.is_object() || schema.empty()) {
        return;
    }
    std::string text = "Answer in JSON that follows this schema:\n" + schema.dump();
    if (field(described, "description").is_string()) {
        text += "\n" + described.at("description").get<std::string>();
    }
    // As the user's, since some templates move a system message to the start of the prompt.
    const Json notice = { { "role", "user" }, { "content", text } };
    const Json & given = body.at("messages");
    const size_t place = place_for(given, schema);
    Json messages = Json::array();
    for (size_t index = 0; index <= given.size(); ++index) {
        if (index == place) {
            messages.push_back(notice);
        }
        if (index < given.size()) {
            messages.push_back(given.at(index));
        }
    }
    body["messages"] = messages;
}

} // namespace lh
