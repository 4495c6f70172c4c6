#include "chat/fields.hpp"
#include "grammar/schema.hpp"
#include "server/protocols.hpp"

namespace lh {
namespace {

void tidy_block(Json & block, const std::string & path) {
    const std::string type = text_field(block, "type", path);
    const Json source = field(block, "source");
    if (type == "document" && field(source, "type") == "text") {
        const std::string title = block.contains("title") ? text_field(block, "title", path) + "\n" : "";
        block = text_part(title + text_field(source, "data", path + ".source"));
    } else if (type == "document" || (type == "image" && field(source, "type") != "base64" && field(source, "type") != "url")) {
        refuse(path + ".source.type", "is " + field(source, "type").dump() + ", which is not supported");
    } else if (type == "tool_result") {
        Json & content = block["content"];
        content = content.is_array() ? content : Json::array({ text_part(content.is_string() ? content.get<std::string>() : content.is_null() ? "" : content.dump()) });
        for_each_object(content, path + ".content", tidy_block);
        if (field(block, "is_error") == true) {
            Json marked = Json::array({ text_part("Error: ") });
            marked.insert(content);
            content = marked;
        }
    } else if (!is_among(type, { "text", "image", "thinking", "redacted_thinking", "tool_use", "tool_reference" })) {
        refuse(path + ".type", "is \"" + type + "\", which is not supported");
    }
}

// The conversion would put a turn's text before its results, and so between a call and its result.
Json results_first(Json & messages) {
    Json ordered = Json::array();
    for_each_object(messages, "messages", [&](Json & message, const std::string & path) {
        text_field(message, "role", path);
        if (!field(message, "content").is_array()) {
            ordered.push_back(message);
            return;
        }
        Json results = Json::array(), others = Json::array();
        for_each_object(message.at("content"), path + ".content", [&](Json & block, const std::string & place) {
            tidy_block(block, place);
            (block.at("type") == "tool_result" ? results : others).push_back(block);
        });
        for (const Json & blocks : { results, others }) {
            ordered.push_back({ { "role", message.at("role") }, { "content", blocks } });
        }
    });
    return ordered;
}

void check_tool(Json & tool, const std::string & path) {
    if (tool.value("type", Json("custom")) != "custom") {
        refuse(path + ".type", "is " + tool.at("type").dump() + "; only tools with an input_schema are supported");
    }
    text_field(tool, "name", path);
    if (field(tool, "strict") == true) {
        check_tool_schema(field(tool, "input_schema"), path + ".input_schema");
    }
}

void pass_on_tool_choice(const Json & choice, Json & chat) {
    const std::string type = text_field(choice, "type", "tool_choice");
    chat["tool_choice"] = type == "tool" ? Json{ { "name", text_field(choice, "name", "tool_choice") } } : Json(type == "any" ? "required" : type);
    if (field(choice, "disable_parallel_tool_use") == true) {
        chat["parallel_tool_calls"] = false;
    }
}

} // namespace

Json tidy_anthropic_request(Json body) {
    tidy_object(body, "the request");
    refuse_fields(body, { "container", "mcp_servers" });
    body["messages"] = results_first(body["messages"]);
    if (body.contains("tools")) {
        for_each_object(body.at("tools"), "tools", check_tool);
    }

    Json chat = body.value("extra_params", Json::object()); // these reach the chat request as they are
    if (body.contains("tool_choice")) {
        pass_on_tool_choice(body.at("tool_choice"), chat);
    }
    if (body.contains("thinking")) {
        body["chat_template_kwargs"]["enable_thinking"] = text_field(body.at("thinking"), "type", "thinking") != "disabled";
    }
    const Json & configured = field(field(body, "output_config"), "format");
    if (const Json & format = configured.is_null() ? field(body, "output_format") : configured; !format.is_null()) {
        chat["response_format"] = format;
    }
    body["extra_params"] = chat;
    return body;
}

} // namespace lh
