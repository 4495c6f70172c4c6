#include "server/responses_tools.hpp"

#include "chat/fields.hpp"

#include <utility>

namespace lh {
namespace {

// A tool that has a type in place of a name.
struct BuiltIn {
    const char * arguments_key; // in its call's item
    const char * description;
    const char * parameters;
};

const std::map<std::string, BuiltIn> BUILT_IN = {
    { "tool_search", { "arguments", "Finds more tools.", R"({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]})" } },
    { "local_shell", { "action", "Runs a program. `command` is the program and its arguments.", R"({"type": "object", "properties": {
        "command": {"type": "array", "items": {"type": "string"}}, "working_directory": {"type": "string"}, "timeout_ms": {"type": "integer"}},
        "required": ["command"], "additionalProperties": false})" } },
    { "shell", { "action", "Runs shell commands, one after another.", R"({"type": "object", "properties": {
        "commands": {"type": "array", "items": {"type": "string"}}, "timeout_ms": {"type": "integer"}},
        "required": ["commands"], "additionalProperties": false})" } },
    { "apply_patch", { "operation", "Creates, changes or deletes one file. In `diff`, a line starts with + if it is added, with - if it is removed and "
        "with a space if it is context, and a line @@ starts each hunk of a change. To delete, leave `diff` empty.", R"({"type": "object", "properties": {
        "type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": {"type": "string"}, "diff": {"type": "string"}},
        "required": ["type", "path", "diff"], "additionalProperties": false})" } },
};

std::string optional_text(const Json & object, const std::string & key) {
    return field(object, key).is_string() ? object.at(key).get<std::string>() : "";
}

std::string paragraphs(const std::string & first, const std::string & second) {
    return first + (first.empty() || second.empty() ? "" : "\n\n") + second;
}

// The type of the tool that a tool, a choice or a call is about.
std::string tool_type(const Json & named) {
    const std::string type = optional_text(named, "type");
    const size_t suffix = type.rfind("_call");
    return type == "custom_tool_call" ? "custom" : suffix != std::string::npos && suffix + 5 == type.size() ? type.substr(0, suffix) : type;
}

bool runs_in_client(const Json & named) {
    const std::string type = tool_type(named);
    if (type == "tool_search") {
        return field(named, "execution") == "client";
    }
    if (type == "shell") {
        return field(named, "environment").is_null() || field(named.at("environment"), "type") == "local";
    }
    return type == "function" || type == "custom" || BUILT_IN.count(type);
}

std::string joined_name(const std::string & space, const std::string & name) {
    return space.empty() || space == "functions" ? name : space + (space.back() == '_' ? "" : "__") + name;
}

// A custom tool takes free text, which becomes the function's only parameter.
Json custom_parameters(const Json & format) {
    Json input = { { "type", "string" } };
    if (const std::string grammar = optional_text(format, "definition"); !grammar.empty()) {
        input["description"] = "Text that follows this " + optional_text(format, "syntax") + " grammar:\n" + grammar;
    }
    return { { "type", "object" }, { "properties", Json{ { "input", input } } }, { "required", Json::array({ "input" }) }, { "additionalProperties", false } };
}

Json as_function(const Json & tool, const std::string & type, const std::string & introduction) {
    Json function = { { "type", "function" }, { "strict", tool.value("strict", Json(false)) } };
    std::string description = optional_text(tool, "description");
    if (type == "custom") {
        function["parameters"] = custom_parameters(field(tool, "format"));
    } else if (tool.contains("parameters")) {
        function["parameters"] = tool.at("parameters");
    }
    if (const auto built_in = BUILT_IN.find(type); built_in != BUILT_IN.end()) {
        function["parameters"] = tool.value("parameters", Json::parse(built_in->second.parameters));
        description = description.empty() ? built_in->second.description : description;
    }
    function["description"] = paragraphs(introduction, description);
    return function;
}

// So much of the text as has been written.
std::string custom_input(const std::string & arguments) {
    // An unfinished escape, such as a pair of surrogates, is left for later.
    for (size_t cut = 0; cut < 12 && cut <= arguments.size(); ++cut) {
        for (const char * ending : { "", "}", "\"}" }) {
            if (const Json parsed = Json::parse_no_throw(arguments.substr(0, arguments.size() - cut) + ending); parsed.is_object()) {
                return optional_text(parsed, "input");
            }
        }
    }
    return "";
}

} // namespace

ResponsesTools::ResponsesTools(const Json & request) {
    if (!field(request, "tools").is_null()) {
        offer_all(request.at("tools"), "tools", "", "");
    }
    const Json & input = field(request, "input");
    for (size_t index = 0; input.is_array() && index < input.size(); ++index) {
        if (is_among(optional_text(input.at(index), "type"), { "additional_tools", "tool_search_output" })) {
            offer_all(field(input.at(index), "tools"), "input[" + std::to_string(index) + "].tools", "", "");
        }
    }
}

// A namespace's description is given once, with its first tool.
void ResponsesTools::offer_all(Json tools, const std::string & path, const std::string & space, std::string introduction) {
    for_each_object(tools, path, [&](Json & tool, const std::string & place) {
        const std::string type = text_field(tool, "type", place);
        if (type == "namespace" && space.empty()) {
            return offer_all(field(tool, "tools"), place + ".tools", text_field(tool, "name", place), optional_text(tool, "description"));
        }
        if (!runs_in_client(tool)) {
            return hosted_.push_back(type);
        }
        if (!BUILT_IN.count(type)) {
            text_field(tool, "name", place);
        }
        const Tool identity = identify(tool, space);
        const std::string name = function_name(Json{ { "type", type }, { "namespace", space }, { "name", identity.name } });
        if (by_function_.emplace(name, identity).second) {
            Json function = as_function(tool, type, std::exchange(introduction, ""));
            function["name"] = name;
            functions_.push_back(function);
        }
    });
}

ResponsesTools::Tool ResponsesTools::identify(const Json & named, const std::string & space) {
    const std::string type = tool_type(named);
    return { type, space, BUILT_IN.count(type) ? type : optional_text(named, "name") };
}

std::string ResponsesTools::function_name(const Json & named) const {
    const Tool tool = identify(named, optional_text(named, "namespace"));
    std::string name = joined_name(tool.space, tool.name);
    while (by_function_.count(name) && !(by_function_.at(name) == tool)) {
        name += "_";
    }
    return name;
}

std::string ResponsesTools::function_chosen_by(const Json & choice) const {
    const std::string name = function_name(choice);
    const Tool chosen = identify(choice, "");
    std::vector<std::string> namesakes;
    for (const auto & [function, tool] : by_function_) {
        if (tool.type == chosen.type && tool.name == chosen.name) {
            namesakes.push_back(function);
        }
    }
    return by_function_.count(name) || namesakes.size() != 1 ? name : namesakes.front();
}

Json ResponsesTools::as_function_call(const Json & item) const {
    const std::string type = tool_type(item);
    const auto built_in = BUILT_IN.find(type);
    if (field(item, "type") == type || (type != "function" && type != "custom" && built_in == BUILT_IN.end())) {
        return nullptr;
    }
    Json arguments = field(item, built_in == BUILT_IN.end() ? "arguments" : built_in->second.arguments_key);
    if (type == "custom") {
        arguments = Json{ { "input", field(item, "input") } };
    } else if (type == "local_shell" && arguments.is_object()) {
        tidy_object(arguments, "action");
        arguments.erase("type");
        if (field(arguments, "env").empty()) {
            arguments.erase("env");
        }
    }
    return { { "type", "function_call" }, { "name", function_name(item) }, { "arguments", arguments.is_string() ? arguments.get<std::string>() : arguments.dump() } };
}

Json ResponsesTools::item_for(const std::string & function, const std::string & arguments) const {
    const auto found = by_function_.find(function);
    const Tool tool = found == by_function_.end() ? Tool{ "function", "", function } : found->second;
    if (const auto built_in = BUILT_IN.find(tool.type); built_in != BUILT_IN.end()) {
        Json parsed = Json::parse_no_throw(arguments), item = { { "type", tool.type + "_call" } };
        if (tool.type == "local_shell" && parsed.is_object()) {
            parsed["type"] = "exec";
            parsed["env"] = Json::object();
        } else if (tool.type == "tool_search") {
            item["execution"] = "client";
        }
        item[built_in->second.arguments_key] = parsed;
        return parsed.is_object() ? item : Json();
    }
    Json item = tool.type == "custom" ? Json{ { "type", "custom_tool_call" }, { "input", custom_input(arguments) } } :
                                        Json{ { "type", "function_call" }, { "arguments", arguments } };
    item["name"] = tool.name;
    if (!tool.space.empty()) {
        item["namespace"] = tool.space;
    }
    return item;
}

} // namespace lh
