// llama.cpp's chat templates and parsers, behind C functions that speak JSON.
#include "bridge/chat.hpp"

#include "base/failure.hpp"
#include "chat/conversation.hpp"
#include "chat/fields.hpp"
#include "chat/marker_break.hpp"
#include "chat/markers.hpp"
#include "chat/reasoning_effort.hpp"
#include "chat/request.hpp"
#include "chat/results.hpp"
#include "chat/tool_prelude.hpp"
#include "grammar/schema.hpp"
#include "json-schema-to-grammar.h"
#include "llamahybrid.h"
#include "log.h"

#include <utility>

namespace {

[[maybe_unused]] const bool silenced = (common_log_set_verbosity_thold(-1), true); // it would print what the exceptions say

template <typename Work> const char * answer(Work work) {
    thread_local std::string text;
    return lh::logging_failure([&] { text = common_json(work()).dump_safe(); }) ? text.c_str() : nullptr;
}

common_chat_templates_inputs inputs_of(const common_chat_templates * templates, common_json request) {
    common_chat_templates_inputs inputs;
    inputs.named_tool = lh::tidy_chat_request(request);
    inputs.messages = common_chat_msgs_parse_oaicompat(request.at("messages"));
    inputs.tools = common_chat_tools_parse_oaicompat(request.at("tools"));
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(request.at("tool_choice").get<std::string>());
    inputs.continue_final_message = common_chat_continuation_parse(request.at("continue_final_message"));
    if (inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE && (inputs.messages.back().role != "assistant" || !inputs.messages.back().tool_calls.empty())) {
        throw std::invalid_argument("continue_final_message needs a last message from the assistant, without tool calls");
    }
    inputs.parallel_tool_calls = request.at("parallel_tool_calls").get<bool>();
    inputs.json_schema = request.contains("response_format") ? request.at("response_format").at("schema").dump() : "";
    inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
    inputs.enable_thinking = request.at("template_kwargs").value("enable_thinking", true);
    for (const auto & item : request.at("template_kwargs").items()) {
        inputs.chat_template_kwargs[item.key()] = item.value().dump();
    }
    if (!lh::field(request, "reasoning_effort").is_null()) {
        lh::apply_reasoning_effort(lh::text_field(request, "reasoning_effort", "the request"), templates, inputs);
    }
    return inputs;
}

} // namespace

common_chat_templates * lh_new_templates(const llama_model * model) {
    common_chat_templates_ptr templates;
    lh::logging_failure([&] { templates = common_chat_templates_init(model, ""); });
    return templates.release();
}

void lh_free_templates(common_chat_templates * templates) {
    common_chat_templates_free(templates);
}

const char * lh_template_abilities(const common_chat_templates * templates) {
    return answer([&] { return common_chat_templates_get_caps(templates); });
}

lh_chat * lh_new_chat(const common_chat_templates * templates, const llama_model * model, const char * request) {
    lh_chat * chat = nullptr;
    lh::logging_failure([&] {
        const llama_vocab * vocab = llama_model_get_vocab(model);
        const common_chat_templates_inputs inputs = inputs_of(templates, common_json::parse(request));
        const common_chat_session session(templates, vocab, inputs);
        const bool has_marker = !inputs.tools.empty() && lh::has_tool_prelude(common_chat_templates_source(templates, "tool_use"));
        chat = new lh_chat{ session, lh::AnswerFinder(session), {}, session.msg(), {} };
        chat->parser = { &chat->session, vocab, has_marker ? lh::tool_marker_tokens(vocab) : std::set<llama_token>() };
    });
    return chat;
}

void lh_free_chat(lh_chat * chat) {
    delete chat;
}

const char * lh_describe_chat(const lh_chat * chat) {
    return answer([&] {
        common_params_sampling sampling;
        chat->session.apply_sampling(sampling);
        return common_json{
            { "prompt", chat->session.prompt().str() },
            { "stops", chat->session.additional_stops() },
            { "visible_tokens", sampling.preserved_tokens },
            { "marker", lh::TOOL_MARKER },
            { "marker_tokens", chat->parser.marker_tokens },
        };
    });
}

lh_reply_parser lh_parser_of(const lh_chat * chat) {
    return chat->parser.for_prompt_cache();
}

bool lh_is_in_answer(const lh_chat * chat, const char * text, size_t size, size_t position) {
    return chat->answer.is_in_answer({ text, size }, position);
}

const char * lh_tidy_for_handler(const llama_model * model, const char * json, bool checks_roles) {
    return answer([&] {
        const char * source = llama_model_chat_template(model, nullptr);
        source = source ? source : "";
        common_json request = common_json::parse(json);
        common_json & messages = request.at("messages");
        for (size_t index = 0; checks_roles && index < messages.size(); ++index) {
            const std::string role = lh::lower_case(lh::text_field(messages.at(index), "role", "messages[" + std::to_string(index) + "]"));
            lh::check_role(role, index, source);
            messages.at(index)["role"] = role == "developer" ? "system" : role;
        }
        lh::order_results(messages);
        lh::Markers(llama_model_get_vocab(model), source).escape_request(request);
        return request;
    });
}

const char * lh_schema_grammar(const char * schema) {
    return answer([&] {
        const std::string plain = lh::without_breaks(common_json::parse(schema).dump()); // a handler's tools have them, for its prompt
        return json_schema_to_grammar(common_chat_schema_from_json(common_json::parse(plain)));
    });
}

bool lh_check_schema(const char * schema, const char * name) {
    return lh::logging_failure([&] { lh::check_schema(common_json::parse(schema), name); });
}

void lh_add_to_chat(lh_chat * chat, const char * text, size_t size, int32_t token) {
    chat->unparsed.append(std::string(text, size), token);
}

const char * lh_parse_chat(lh_chat * chat, bool complete) {
    return answer([&] {
        const common_chat_input added = std::exchange(chat->unparsed, {});
        const common_chat_msg & message = complete ? chat->session.finish(added) : chat->session.feed(added);
        common_json changes = common_json::array();
        for (const auto & diff : common_chat_msg_diff::compute_diffs(chat->reported, message)) {
            changes.push_back(common_json{
                { "reasoning_content", diff.reasoning_content_delta },
                { "content", diff.content_delta },
                { "call", diff.tool_call_index == std::string::npos ? -1 : int(diff.tool_call_index) },
                { "id", diff.tool_call_delta.id },
                { "name", diff.tool_call_delta.name },
                { "arguments", diff.tool_call_delta.arguments },
            });
        }
        chat->reported = message;
        return changes;
    });
}
