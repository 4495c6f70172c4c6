#include "chat/reading.hpp"

#include "chat-peg-parser.h"
#include "chat/tagged_arguments.hpp"

#include <optional>

namespace lh {
namespace {

using Tags = common_chat_peg_builder;

constexpr size_t NONE = std::string::npos;

// After the closing quote; NONE if that has not come yet.
size_t end_of_string(const std::string & json, size_t opening) {
    size_t at = opening + 1;
    while (at < json.size() && json[at] != '"') {
        at += json[at] == '\\' ? 2 : 1;
    }
    return at < json.size() ? at + 1 : NONE;
}

// The first value counts, as a stream has sent it. For the start of a JSON text, this gives the start of the whole text's result.
std::string without_repeated_keys(const std::string & json) {
    std::vector<std::optional<std::set<std::string>>> levels; // an object's keys; nothing for an array
    size_t skipping_level = 0;
    std::string kept;
    for (size_t at = 0, end; at < json.size(); at = end) {
        const char c = json[at];
        end = c == '"' ? std::min(end_of_string(json, at), json.size()) : at + 1;
        if ((c == ',' || c == '}') && skipping_level == levels.size()) {
            skipping_level = 0;
        }
        if (c == '{' || c == '[') {
            levels.push_back(c == '{' ? std::optional(std::set<std::string>()) : std::nullopt);
        } else if ((c == '}' || c == ']') && !levels.empty()) {
            levels.pop_back();
        }
        if ((c == '{' || c == ',') && !skipping_level && !levels.empty() && levels.back()) {
            const size_t key = json.find_first_not_of(" \t\r\n", end);
            const size_t key_end = key != NONE && json[key] == '"' ? end_of_string(json, key) : key;
            if (key_end == NONE && c == ',') {
                break;
            }
            if (key_end != NONE && !levels.back()->insert(json.substr(key, key_end - key)).second) {
                skipping_level = levels.size();
            }
        }
        if (!skipping_level) {
            kept.append(json, at, end - at);
        }
    }
    return kept;
}

// Where the last text or call ends in the first `size` bytes of the reply; nothing if they do not fit the format.
std::optional<size_t> read_until(const common_chat_input & reply, size_t size, const common_chat_parser_params & params) {
    common_chat_input input = reply.substr(0, size);
    input.prepend(params.generation_prompt);
    common_peg_parse_context context(input.text, input.tokens, COMMON_PEG_PARSE_FLAG_LENIENT);
    const common_peg_parse_result result = params.parser.parse(context);
    size_t end = params.generation_prompt.size();
    context.ast.visit(result, [&](const common_peg_ast_node & node) {
        if (node.tag == Tags::TOOL_NAME) {
            end = result.end;
        } else if (node.tag == Tags::CONTENT || node.tag == Tags::REASONING) {
            end = std::max(end, node.end);
        }
    });
    return result.fail() ? std::nullopt : std::optional(end - params.generation_prompt.size());
}

// Llama 3's format, for one, takes any brace for the start of a call.
common_chat_msg with_the_rest_as_content(const common_chat_input & reply, const common_chat_parser_params & params) {
    size_t fitting = 0;
    for (size_t too_long = reply.size() + 1; fitting + 1 < too_long;) {
        const size_t middle = (fitting + too_long) / 2;
        (read_until(reply, middle, params) ? fitting : too_long) = middle;
    }
    common_chat_msg message = fitting ? common_chat_parse(reply.substr(0, fitting), true, params) : common_chat_msg();
    for (const common_chat_tool_call & call : message.tool_calls) {
        if (!common_json::parse_no_throw(call.arguments).is_object()) {
            throw std::runtime_error("the model's call of " + call.name + " is not in its chat template's format");
        }
    }
    message.role = "assistant";
    message.content += reply.text.substr(read_until(reply, fitting, params).value_or(0));
    return message;
}

} // namespace

common_chat_msg read_reply(const common_chat_input & reply, bool is_partial, const common_chat_parser_params & params) {
    common_chat_msg message;
    try {
        message = common_chat_parse(reply, is_partial, params);
    } catch (const std::runtime_error &) {
        if (!is_partial) { // until then, an empty message leaves the session's last one standing
            message = with_the_rest_as_content(reply, params);
        }
    }
    for (common_chat_tool_call & call : message.tool_calls) {
        call.arguments = without_repeated_keys(call.arguments);
    }
    // A missing parameter may yet follow what looks like the call's end.
    if (is_partial && !message.tool_calls.empty() && params.parser.has_rule(TAGGED_ARGUMENTS_RULE)) {
        std::string & arguments = message.tool_calls.back().arguments;
        if (string_ends_with(arguments, "}") && common_json::parse_no_throw(arguments).is_object()) {
            arguments.pop_back();
        }
    }
    return message;
}

} // namespace lh
