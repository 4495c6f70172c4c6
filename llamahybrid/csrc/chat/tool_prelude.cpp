#include "chat/tool_prelude.hpp"

#include <algorithm>

namespace lh {
namespace {

constexpr const char * SIGNATURE = "set lh = namespace(messages=[], calls=[])";
constexpr const char * PRELUDE = R"jinja(
{%- set lh = namespace(messages=[], calls=[]) %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set lh.calls = [] %}
        {%- for call in message.tool_calls %}
            {%- set called = {"name": call.function.name, "arguments": call.function.arguments} %}
            {%- set lh.calls = lh.calls + [called] %}
        {%- endfor %}
        {%- set content = (message.content or "") + "<tool_call>" + lh.calls | tojson %}
        {%- set lh.messages = lh.messages + [{"role": "assistant", "content": content}] %}
    {%- elif message.role == "tool" %}
        {%- set content = "The tool returned: " + message.content %}
        {%- set lh.messages = lh.messages + [{"role": "user", "content": content}] %}
    {%- elif tools and loop.first and (message.role == "system" or UNLISTED) %}
        {%- set content = message.content + '\n\nTo use a tool, reply with <tool_call>' %}
        {%- set content = content + '[{"name": ..., "arguments": {...}}].' %}
        {%- set content = content + (" The tools are: " + tools | tojson if UNLISTED else "") %}
        {%- set lh.messages = [{"role": message.role, "content": content}] %}
    {%- else %}
        {%- set lh.messages = lh.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = lh.messages -%}
)jinja";

} // namespace

std::string with_tool_prelude(const common_chat_template & own) {
    if (own.original_caps().supports_tool_calls) {
        return "";
    }
    std::string prelude = PRELUDE;
    string_replace_all(prelude, "UNLISTED", own.source().find("tools") == std::string::npos ? "true" : "false");
    return prelude + own.source();
}

bool has_tool_prelude(const std::string & source) {
    return source.find(SIGNATURE) != std::string::npos;
}

std::set<llama_token> tool_marker_tokens(const llama_vocab * vocab) {
    std::set<llama_token> markers;
    for (const char * spelling : { TOOL_MARKER, "<|tool_call|>", "[TOOL_CALLS]" }) {
        if (const llama_tokens tokens = common_tokenize(vocab, spelling, false, true); tokens.size() == 1) {
            markers.insert(tokens[0]);
        }
    }
    return markers;
}

bool needs_tool_prelude(const common_chat_template * tool_use, const std::vector<common_chat_msg> & messages) {
    const auto is_call_or_result = [](const common_chat_msg & message) { return !message.tool_calls.empty() || message.role == "tool"; };
    return tool_use && std::any_of(messages.begin(), messages.end(), is_call_or_result) && has_tool_prelude(tool_use->source());
}

} // namespace lh
