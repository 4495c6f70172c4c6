#include "chat/conversation.hpp"

#include "chat/fields.hpp"

#include <utility>

namespace lh {
namespace {

using Messages = std::vector<common_chat_msg>;

common_chat_msg message(const std::string & role, const std::string & content) {
    common_chat_msg made;
    made.role = role;
    made.content = content;
    return made;
}

bool instructs(const common_chat_msg & turn) {
    return turn.role == "system" || turn.role == "developer";
}

void append(common_chat_msg & turn, const common_chat_msg & next) {
    if (turn.content_parts.empty() && next.content_parts.empty()) {
        turn.content += (turn.content.empty() || next.content.empty() ? "" : "\n\n") + next.content;
    } else {
        if (!turn.content.empty()) {
            turn.content_parts.push_back({ "text", std::exchange(turn.content, ""), "" });
        }
        if (!next.content.empty()) {
            turn.content_parts.push_back({ "text", next.content, "" });
        }
        turn.content_parts.insert(turn.content_parts.end(), next.content_parts.begin(), next.content_parts.end());
    }
    turn.reasoning_content += next.reasoning_content;
    turn.tool_calls.insert(turn.tool_calls.end(), next.tool_calls.begin(), next.tool_calls.end());
}

[[noreturn]] void refuse_role(const std::string & role, size_t index) {
    refuse("messages[" + std::to_string(index) + "].role",
           "is \"" + role + "\", which the model's chat template does not know; use system, developer, user, assistant or tool");
}

// Whether the template shows a message of this role in the middle of a conversation.
bool shows(const common_chat_templates * templates, const std::string & role) {
    const std::string text = "<is this shown?>";
    common_chat_templates_inputs probe;
    probe.messages = { message("system", "a"), message("user", "b"), message("assistant", "c"), message(role, text), message("user", "d") };
    try {
        return common_chat_templates_apply(templates, probe).prompt.str().find(text) != std::string::npos;
    } catch (const std::exception &) {
        return false;
    }
}

// A later instruction stays in its place, so that the prompt before it can be reused.
Messages in_known_roles(const common_chat_templates * templates, const Messages & messages) {
    const Json abilities = common_chat_templates_get_caps(templates);
    std::map<std::string, bool> shown = { { "user", true }, { "assistant", true } };
    if (field(abilities, "supports_tool_calls") == true) {
        shown["tool"] = true;
    }
    Messages fitted;
    for (size_t index = 0; index < messages.size(); ++index) {
        const common_chat_msg & turn = messages[index];
        const bool opens = index == 0 && instructs(turn);
        if (!opens && !shown.count(turn.role)) {
            shown[turn.role] = shows(templates, turn.role);
        }
        if (opens || shown.at(turn.role)) {
            fitted.push_back(turn);
        } else if (instructs(turn) && (instructs(fitted.back()) || fitted.back().role == "tool")) {
            append(fitted.back(), turn); // after a user's turn, templates drop the reasoning behind the calls
        } else if (instructs(turn) || turn.role == "tool") {
            fitted.emplace_back(turn).role = "user";
        } else {
            refuse_role(turn.role, index);
        }
    }
    if (fitted.size() == 1 && instructs(fitted[0]) && field(abilities, "supports_system_role") == false) {
        fitted[0].role = "user"; // llama.cpp would have no turn to put it in
    }
    return fitted;
}

// For templates that show only the first call of a turn, or refuse more.
Messages one_call_a_turn(const Messages & messages) {
    Messages fitted;
    for (size_t index = 0; index < messages.size();) {
        const common_chat_msg & turn = messages[index++];
        fitted.push_back(turn);
        for (size_t call = 1; call < turn.tool_calls.size(); ++call) {
            fitted.back().tool_calls.resize(1);
            if (index < messages.size() && messages[index].role == "tool") {
                fitted.push_back(messages[index++]);
            }
            fitted.emplace_back(message("assistant", "")).tool_calls = { turn.tool_calls[call] };
        }
    }
    return fitted;
}

// For templates that insist on a user's turn first, and on taking turns.
Messages alternating(const Messages & messages) {
    Messages fitted;
    for (const common_chat_msg & turn : messages) {
        if (!fitted.empty() && fitted.back().role == turn.role && turn.role != "tool") {
            append(fitted.back(), turn);
        } else {
            fitted.push_back(turn);
        }
    }
    const auto first = std::find_if_not(fitted.begin(), fitted.end(), instructs);
    if (first == fitted.end() || first->role != "user") {
        fitted.insert(first, message("user", ""));
    }
    return fitted;
}

} // namespace

void check_role(const std::string & role, size_t index, const std::string & template_source) {
    const auto is_named = [&](char quote) { return !role.empty() && template_source.find(quote + role + quote) != std::string::npos; };
    if (!is_among(role, { "system", "developer", "user", "assistant", "tool", "function" }) && !is_named('"') && !is_named('\'')) {
        refuse_role(role, index);
    }
}

common_chat_params apply_fitted(const common_chat_templates * templates, common_chat_templates_inputs & inputs) {
    inputs.messages = in_known_roles(templates, inputs.messages);
    if (field(common_chat_templates_get_caps(templates), "supports_parallel_tool_calls") == false) {
        inputs.messages = one_call_a_turn(inputs.messages);
    }
    try {
        return common_chat_templates_apply(templates, inputs);
    } catch (const std::exception &) {
        inputs.messages = alternating(inputs.messages);
        return common_chat_templates_apply(templates, inputs);
    }
}

} // namespace lh
