#include "base64.hpp"
#include "chat/fields.hpp"
#include "log.h"
#include "server/protocols.hpp"
#include "server/responses_tools.hpp"

namespace lh {
namespace {

Json input_text(const std::string & text) {
    return { { "type", "input_text" }, { "text", text } };
}

std::string file_text(const Json & part, const std::string & path) {
    const std::string data = part.contains("file_data") ? text_field(part, "file_data", path) : "";
    const size_t encoding = data.find(";base64,");
    if (data.rfind("data:text/", 0) != 0 || encoding == std::string::npos) {
        refuse(path + ".file_data", "must be a data: URL of a text in base64; no other file is supported");
    }
    try {
        return (part.contains("filename") ? text_field(part, "filename", path) + "\n" : "") + base64::decode(data.substr(encoding + 8));
    } catch (const base64_error &) {
        refuse(path + ".file_data", "is not valid base64");
    }
}

// The conversion knows one kind of text part.
Json tidy_parts(Json parts, const std::string & path) {
    if (parts.is_string()) {
        return parts;
    }
    if (!parts.is_array()) {
        refuse(path, "must be a string or a list of parts");
    }
    for (Json & part : parts) {
        part = part.is_string() ? input_text(part) : part;
    }
    for_each_object(parts, path, [](Json & part, const std::string & place) {
        const std::string type = part.contains("type") || !part.contains("text") ? text_field(part, "type", place) : "text";
        if (is_among(type, { "text", "input_text", "output_text", "summary_text", "reasoning_text" })) {
            part = input_text(text_field(part, "text", place));
        } else if (type == "refusal" || type == "encrypted_content") { // Codex passes the model's own words on as the latter
            part = input_text(text_field(part, type, place));
        } else if (type == "input_file") {
            part = input_text(file_text(part, place));
        } else if (type != "input_image") {
            refuse(place + ".type", "is \"" + type + "\", which is not supported");
        }
    });
    return parts;
}

// The conversion reads one text. Other servers send only a summary, or nothing that can be read.
Json as_one_text(const Json & reasoning) {
    std::string text;
    for (const Json & part : field(reasoning, field(reasoning, "content").empty() ? "summary" : "content")) {
        text += (text.empty() ? "" : "\n\n") + text_field(part, "text", "a reasoning item's part");
    }
    return text.empty() ? Json() : Json{ { "type", "reasoning" }, { "summary", Json::array() }, { "content", Json::array({ text_part(text) }) } };
}

Json as_message(const Json & item, const std::string & path) {
    const std::string role = lower_case(text_field(item, "role", path));
    if (!is_among(role, { "user", "assistant", "system", "developer" })) {
        refuse(path + ".role", "is \"" + role + "\", which is not supported");
    }
    return { { "type", "message" }, { "role", role }, { "content", tidy_parts(field(item, "content"), path + ".content") } };
}

// What one of Codex's agents tells another.
Json as_message_from_agent(const Json & item, const std::string & path) {
    const Json said = tidy_parts(field(item, "content"), path + ".content");
    Json parts = Json::array({ input_text("Message from " + text_field(item, "author", path) + ":") });
    parts.insert(said.is_string() ? Json::array({ input_text(said) }) : said);
    return { { "type", "message" }, { "role", "user" }, { "content", parts } };
}

Json result_of(const Json & item, const std::string & path) {
    const Json output = item.value("output", item.value("status", Json("")));
    const auto is_part = [](const Json & each) { return each.is_string() || each.contains("type") || each.contains("text"); };
    if (output.is_string() || (output.is_array() && std::all_of(output.begin(), output.end(), is_part))) {
        return tidy_parts(output, path + ".output");
    }
    return output.dump();
}

std::string found_tools(const Json & search_output, const ResponsesTools & tools) {
    std::string names;
    const auto add = [&](const Json & tool) { names += "\n" + tools.function_name(tool); };
    for (const Json & tool : search_output.at("tools")) {
        if (tool.at("type") != "namespace") {
            add(tool);
            continue;
        }
        for (Json member : tool.at("tools")) {
            member["namespace"] = tool.at("name");
            add(member);
        }
    }
    return names.empty() ? "No tools were found." : "These tools can now be called:" + names;
}

// One of the four items that the conversion knows, or null if the item has nothing for the model to read.
Json tidy_item(const Json & item, const std::string & path, const ResponsesTools & tools) {
    const std::string type = item.contains("type") ? text_field(item, "type", path) : "message";
    const auto call_id = [&] { return text_field(item, type == "local_shell_call_output" && !item.contains("call_id") ? "id" : "call_id", path); };
    if (type == "message") {
        return as_message(item, path);
    }
    if (type == "agent_message") {
        return as_message_from_agent(item, path);
    }
    if (type == "reasoning") {
        return as_one_text(item);
    }
    const bool is_hosted_search = type.rfind("tool_search", 0) == 0 && !item.contains("call_id");
    if (is_hosted_search || is_among(type, { "additional_tools", "web_search_call", "image_generation_call" })) {
        return nullptr;
    }
    if (is_among(type, { "function_call_output", "custom_tool_call_output", "local_shell_call_output", "shell_call_output", "apply_patch_call_output", "tool_search_output" })) {
        const Json output = type == "tool_search_output" ? Json(found_tools(item, tools)) : result_of(item, path);
        return { { "type", "function_call_output" }, { "call_id", call_id() }, { "output", output } };
    }
    if (type == "item_reference") {
        refuse(path + ".type", "is \"item_reference\", but this server stores no items: set `store` to false, and send them whole");
    }
    Json call = tools.as_function_call(item);
    if (call.is_null()) {
        refuse(path + ".type", "is \"" + type + "\", which is not supported");
    }
    if (type == "function_call" || type == "custom_tool_call") {
        text_field(item, "name", path);
    }
    call["call_id"] = call_id();
    return call;
}

Json tidy_tool_choice(Json choice, const ResponsesTools & tools) {
    if (field(choice, "type") == "allowed_tools" && field(choice, "tools").is_array()) {
        for (Json & allowed : choice.at("tools")) {
            allowed = tidy_tool_choice(allowed, tools);
        }
    } else if (choice.is_object() && !choice.contains("function") && is_among(choice.value("type", ""), { "function", "custom", "shell", "apply_patch" })) {
        return { { "type", "function" }, { "name", tools.function_chosen_by(choice) } };
    }
    return choice;
}

// Codex offers OpenAI's web search beside its own tools, unasked, and works without it.
void leave_out_hosted(const ResponsesTools & tools) {
    for (const std::string & type : tools.hosted()) {
        if (tools.functions().empty()) {
            refuse("tools", "has only \"" + type + "\"; this server runs no tools itself");
        }
        LOG_WRN("the tool %s is left out of the prompt: this server runs no tools itself\n", Json(type).dump_safe().c_str());
    }
}

} // namespace

Json tidy_completion_request(Json body) {
    tidy_object(body, "the request");
    refuse_fields(body, { "echo", "suffix" });
    if (body.value("best_of", Json(1)) != 1) {
        refuse("best_of", "is not supported");
    }
    return body;
}

Json tidy_responses_request(Json body) {
    tidy_object(body, "the request");
    refuse_fields(body, { "background", "background_options", "context_management", "conversation", "image", "max_tool_calls", "prompt", "top_logprobs" });
    if (field(body, "truncation") == "auto") {
        refuse("truncation", "may only be \"disabled\"");
    }
    if (field(body, "include").dump().find("logprobs") != std::string::npos) {
        refuse("include", "asks for logprobs, which only chat completions and completions give");
    }
    for (const char * key : { "reasoning", "text" }) {
        if (body.contains(key)) {
            tidy_object(body.at(key), key);
        }
    }
    const ResponsesTools tools(body);
    leave_out_hosted(tools);
    body["tools"] = tools.functions();
    if (body.contains("tool_choice")) {
        body["tool_choice"] = tidy_tool_choice(body.at("tool_choice"), tools);
    }
    if (field(body, "input").is_array()) {
        Json items = Json::array();
        for_each_object(body.at("input"), "input", [&](const Json & item, const std::string & path) {
            if (const Json tidied = tidy_item(item, path, tools); !tidied.is_null()) {
                items.push_back(tidied);
            }
        });
        body["input"] = items;
    }
    return body;
}

} // namespace lh
