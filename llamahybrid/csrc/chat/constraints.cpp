#include "chat/constraints.hpp"

#include "chat-peg-parser.h"
#include "chat/conversation.hpp"
#include "chat/fields.hpp"
#include "chat/hints.hpp"
#include "chat/json_arguments.hpp"
#include "chat/markers.hpp"
#include "json-schema-to-grammar.h"

#include <utility>

namespace lh {
namespace {

using Inputs = common_chat_templates_inputs;

// The whole reply is the tool's arguments, so that any model makes the call, whatever its template.
void demand_named_call(common_chat_params & params, const Inputs & inputs) {
    const auto tool = std::find_if(inputs.tools.begin(), inputs.tools.end(), [&](const auto & each) { return each.name == inputs.named_tool; });
    const auto arguments = common_chat_schema_from_json(common_chat_tool_parameters({ { "parameters", Json::parse(tool->parameters) } }));
    // The parser and the grammar read this before the reply; the model never sees it.
    params.generation_prompt = "\n" + tool->name + "\n";
    params.format = COMMON_CHAT_FORMAT_PEG_NATIVE;
    params.parser = build_chat_peg_parser([&](common_chat_peg_builder & p) {
        return p.tool(p.tool_open(p.literal("\n") + p.tool_name(p.literal(tool->name)) + p.literal("\n")) + p.tool_args(p.rest()));
    });
    params.grammar = build_grammar([&](const common_grammar_builder & builder) {
        builder.add_rule("root", "\" \"? " + gbnf_format_literal(params.generation_prompt) + " " + add_arguments(builder, "arguments", *arguments.root));
    });
    params.thinking_end_tags.clear();
    params.preserved_tokens.clear();
}

// The grammar of the template's own parser, with `content` in the place of free text.
std::string grammar_with(const common_chat_templates * templates, Inputs inputs, common_chat_tool_choice choice, const common_peg_parser_variant & content) {
    inputs.tool_choice = choice;
    inputs.json_schema.clear();
    inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK; // or reasoning would count as content
    common_peg_arena parser = common_chat_templates_apply(templates, inputs).parser;
    for (common_peg_parser_id id = 0; id < parser.size(); ++id) {
        if (const auto * tagged = std::get_if<common_peg_tag_parser>(&parser.get(id)); tagged && tagged->tag == common_chat_peg_builder::CONTENT) {
            const common_peg_parser_id child = tagged->child;
            if (auto * schema = std::get_if<common_peg_schema_parser>(&(parser.get(id) = content))) {
                schema->child = child;
            }
        }
    }
    return build_grammar([&](const common_grammar_builder & builder) { parser.build_grammar(builder); });
}

std::string with_prefixed_rules(const std::string & grammar, const std::string & prefix) {
    const auto in_name = [](char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '-'; };
    std::string renamed;
    char closing = 0;
    for (size_t at = 0; at < grammar.size(); ++at) {
        const char c = grammar[at];
        if (closing && c == '\\') {
            renamed += grammar[at++];
        } else if (closing) {
            closing = c == closing ? '\0' : closing;
        } else if (const size_t kind = std::string_view("\"[<{").find(c); kind != std::string::npos) {
            closing = "\"]>}"[kind];
        } else if (in_name(c) && (at == 0 || !in_name(grammar[at - 1]))) {
            renamed += prefix;
        }
        renamed += grammar[at];
    }
    return renamed;
}

void check_tools_are_shown(const common_chat_params & params, const Inputs & inputs) {
    const std::string prompt = params.prompt.str();
    const auto is_shown = [&](const common_chat_tool & tool) { return tool.defer_loading || prompt.find(tool.name) != std::string::npos; };
    if (std::none_of(inputs.tools.begin(), inputs.tools.end(), is_shown)) {
        refuse("tools", "cannot be used, as this chat template has no place for them");
    }
}

// `inputs` keeps the changes that the template needed.
common_chat_params constrained(const common_chat_templates * templates, Inputs & inputs) {
    const bool named = !inputs.named_tool.empty(), required = inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED;
    const bool may_call = !inputs.tools.empty() && inputs.tool_choice != COMMON_CHAT_TOOL_CHOICE_NONE;
    const std::string schema = may_call ? std::exchange(inputs.json_schema, "") : "";
    if (named) {
        inputs.enable_thinking = false;
        inputs.chat_template_kwargs.erase("enable_thinking");
    }
    common_chat_params params = apply_fitted(templates, inputs);
    if (may_call && !named) {
        check_tools_are_shown(params, inputs);
    }

    const auto only_calls = [&] { return grammar_with(templates, inputs, COMMON_CHAT_TOOL_CHOICE_REQUIRED, common_peg_space_parser{}); };
    if (named) {
        demand_named_call(params, inputs);
    } else if (may_call && required && inputs.continue_final_message == COMMON_CHAT_CONTINUATION_NONE) {
        params.grammar = only_calls(); // llama.cpp's lets the model talk for ever before the call
    } else if (!schema.empty() && !required) {
        const auto document = std::make_shared<common_chat_schema_document>(common_chat_schema_from_json(Json::parse(schema)));
        const common_peg_schema_parser answer = { 0, "response-format", document, document->root.get(), false };
        params.grammar = "root ::= call-root | answer-root\n" + with_prefixed_rules(only_calls(), "call-") +
            with_prefixed_rules(grammar_with(templates, inputs, COMMON_CHAT_TOOL_CHOICE_NONE, answer), "answer-");
    } else {
        return params;
    }
    params.grammar_lazy = false;
    params.grammar_triggers.clear();
    return params;
}

} // namespace

common_chat_params apply_template(const common_chat_templates * templates, const llama_vocab * vocab, Inputs given) {
    const std::string source = common_chat_templates_source(templates) + common_chat_templates_source(templates, "tool_use");
    for (size_t index = 0; index < given.messages.size(); ++index) {
        check_role(given.messages[index].role, index, source);
    }
    const Markers markers(vocab, source);
    markers.escape_conversation(given);
    if (!given.use_jinja) {
        return common_chat_templates_apply(templates, given);
    }

    Inputs inputs = given;
    const bool is_loosened = loosen_schemas(inputs.tools);
    common_chat_params params = constrained(templates, inputs);
    // The prompt shows the tools as they were given, and as text.
    if (markers.escape_tools(given.tools) || is_loosened) {
        inputs.tools = given.tools;
        inputs.tool_choice = COMMON_CHAT_TOOL_CHOICE_NONE; // so that no grammar is made of them
        params.prompt = common_chat_templates_apply(templates, inputs).prompt;
    }
    return params;
}

} // namespace lh
