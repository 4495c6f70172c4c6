#include "chat/request.hpp"

#include "chat/fields.hpp"
#include "chat/results.hpp"
#include "chat/shown_schema.hpp"
#include "grammar/schema.hpp"

namespace lh {
namespace {

void rename(Json & object, const std::string & old_key, const std::string & key) {
    if (object.contains(old_key) && !object.contains(key)) {
        object[key] = object.at(old_key);
    }
    object.erase(old_key);
}

void tidy_parts(Json & message, const std::string & path) {
    for (Json & part : message.at("content")) {
        part = part.is_string() ? text_part(part) : part;
    }
    Json parts = Json::array();
    for_each_object(message.at("content"), path, [&](Json & part, const std::string & place) {
        const std::string type = part.contains("type") || !part.contains("text") ? text_field(part, "type", place) : "text";
        if (is_among(type, { "text", "input_text", "output_text", "refusal" })) {
            parts.push_back(text_part(text_field(part, type == "refusal" ? type : "text", place)));
        } else if (type == "thinking") {
            message["reasoning_content"] = message.value("reasoning_content", "") + text_field(part, type, place);
        } else if (is_among(type, { "image_url", "input_audio", "input_video", "video_url", "tool_reference", "media_marker" })) {
            parts.push_back(part);
        } else {
            refuse(place + ".type", "is \"" + type + "\", which is not supported");
        }
    });
    message["content"] = parts;
}

void tidy_past_call(Json & call, const std::string & path) {
    if (call.value("type", Json("function")) != "function") {
        refuse(path + ".type", "must be \"function\"");
    }
    call["type"] = "function";
    Json & function = call["function"];
    tidy_object(function, path + ".function");
    text_field(function, "name", path + ".function");
    if (call.contains("id")) {
        text_field(call, "id", path);
    }
    // Templates take the arguments apart. What a token limit has cut short is shown as one text.
    const Json given = function.value("arguments", Json(""));
    const std::string text = given.is_string() ? given.get<std::string>() : given.dump();
    if (text.find_first_not_of(" \t\r\n") == std::string::npos || text == "null") {
        function["arguments"] = "{}";
    } else if (!Json::parse_no_throw(text).is_object()) {
        function["arguments"] = Json{ { "arguments", text } }.dump();
    }
}

void tidy_message(Json & message, const std::string & path) {
    const std::string role = lower_case(text_field(message, "role", path));
    message["role"] = role == "function" ? "tool" : role;
    if (field(message, "reasoning").is_string()) {
        rename(message, "reasoning", "reasoning_content");
    }
    if (field(message, "refusal").is_string()) {
        rename(message, "refusal", "content");
    }
    for (const char * key : { "reasoning_content", "name", "tool_call_id" }) {
        if (message.contains(key)) {
            text_field(message, key, path);
        }
    }
    if (message.contains("function_call") && field(message, "tool_calls").empty()) {
        message["tool_calls"] = Json::array({ Json{ { "function", message.at("function_call") } } });
    }
    if (message.contains("tool_calls")) {
        for_each_object(message.at("tool_calls"), path + ".tool_calls", tidy_past_call);
    }

    const bool is_result = message.at("role") == "tool";
    if (!message.contains("content") && (is_result || role == "assistant")) {
        message["content"] = "";
    }
    const Json & content = field(message, "content");
    const bool has_parts = content.is_array() && (content.empty() || content.front().contains("type") || !is_result);
    if (has_parts) {
        tidy_parts(message, path + ".content");
    } else if (is_result && !content.is_string()) {
        message["content"] = content.dump();
    } else if (!content.is_string()) {
        refuse(path + ".content", "must be a string or a list of parts");
    }
}

void tidy_tool(Json & tool, const std::string & path) {
    if (tool.value("type", Json("function")) != "function") {
        refuse(path + ".type", "is " + tool.at("type").dump() + "; only \"function\" is supported");
    }
    tool["type"] = "function";
    tidy_object(tool["function"], path + ".function");
    text_field(tool.at("function"), "name", path + ".function");
    if (tool.at("function").contains("description")) {
        text_field(tool.at("function"), "description", path + ".function");
    }
    if (!tool.at("function").value("parameters", Json::object()).is_object()) {
        refuse(path + ".function.parameters", "must be an object");
    }
}

// Chat completions nest what the Responses API spells flat.
const Json & unwrapped(const Json & object, const std::string & key) {
    return object.contains(key) ? object.at(key) : object;
}

const Json & tool_named_by(const Json & choice, const Json & tools) {
    if (choice.value("type", Json("function")) != "function") {
        refuse("tool_choice.type", "is " + choice.at("type").dump() + ", which is not supported");
    }
    const std::string name = text_field(unwrapped(choice, "function"), "name", "tool_choice.function");
    for (const Json & tool : tools) {
        if (tool.at("function").at("name") == name) {
            return tool;
        }
    }
    refuse("tool_choice", "names \"" + name + "\", which is not among the tools");
}

std::string resolve_tool_choice(Json & body) {
    Json choice = body.value("tool_choice", Json("auto"));
    std::string named;
    if (field(choice, "type") == "allowed_tools") {
        const Json allowed = unwrapped(choice, "allowed_tools");
        Json tools = Json::array();
        for (const Json & each : field(allowed, "tools")) {
            tools.push_back(tool_named_by(each, field(body, "tools")));
        }
        body["tools"] = tools;
        choice = allowed.value("mode", Json("auto"));
    } else if (choice.is_object()) {
        named = tool_named_by(choice, field(body, "tools")).at("function").at("name").get<std::string>();
        choice = "required";
    }
    if (choice != "auto" && choice != "none" && choice != "required") {
        refuse("tool_choice", "is " + choice.dump() + ", not \"auto\", \"none\", \"required\" or a function");
    }
    if (choice == "required" && field(body, "tools").empty()) {
        refuse("tool_choice", "is \"required\", and there are no tools");
    }
    body["tool_choice"] = choice;
    return named;
}

// A tool's schema is a hint to the model, unless the tool is strict or named.
void check_schemas(const Json & body, const std::string & named) {
    for (const Json & tool : field(body, "tools")) {
        const Json & function = tool.at("function");
        if (function.contains("parameters") && function.value("strict", Json(function.at("name") == named)) == true) {
            if (function.at("parameters").dump().find("\"enum\":[]") != std::string::npos) {
                refuse("the schema of the tool " + function.at("name").get<std::string>(), "has an empty enum; fill it, or give \"strict\": false");
            }
            (function.at("name") == named ? check_schema : check_tool_schema)(function.at("parameters"), "the schema of the tool " + function.at("name").get<std::string>());
        }
    }
    const Json & format = unwrapped(field(body, "response_format"), "json_schema");
    if (!field(format, "schema").is_null() && field(format, "strict") != false) {
        check_schema(format.at("schema"), "response_format's schema");
    }
    if (body.contains("json_schema")) {
        check_bare_schema(body.at("json_schema"), "json_schema");
    }
}

} // namespace

std::string tidy_chat_request(Json & body) {
    tidy_object(body, "the request");
    refuse_fields(body, { "audio", "web_search_options", "moderation", "functions" });
    if (field(body, "modalities").dump().find("audio") != std::string::npos) {
        refuse("modalities", "may hold only \"text\"");
    }
    for_each_object(body["messages"], "messages", tidy_message);
    if (body.at("messages").empty()) {
        refuse("messages", "is empty");
    }
    order_results(body.at("messages"));
    if (body.contains("tools")) {
        for_each_object(body.at("tools"), "tools", tidy_tool);
    }
    if (body.contains("response_format")) {
        tidy_object(body.at("response_format"), "response_format");
    }
    const std::string named = resolve_tool_choice(body);
    check_schemas(body, named);
    show_schema(body);
    return named;
}

} // namespace lh
