#include "chat/reply_parser.hpp"

#include "chat/tool_prelude.hpp"

#include <algorithm>

namespace lh {
namespace {

common_chat_input spelled(const ReplyParser & parser, const int32_t * tokens, int n_tokens) {
    common_chat_input text;
    for (const int32_t * token = tokens; token < tokens + n_tokens; ++token) {
        text.append(parser.marker_tokens.count(*token) ? TOOL_MARKER : common_token_to_piece(parser.vocab, *token, true), *token);
    }
    return text;
}

// The order of an object's keys does not count.
bool are_equal(const common_json & a, const common_json & b) {
    if (a.is_object() && b.is_object() && a.size() == b.size()) {
        for (const auto & item : a.items()) {
            if (!b.contains(item.key()) || !are_equal(item.value(), b.at(item.key()))) {
                return false;
            }
        }
        return true;
    }
    if (a.is_array() && b.is_array() && a.size() == b.size()) {
        size_t index = 0;
        while (index < a.size() && are_equal(a.at(index), b.at(index))) {
            ++index;
        }
        return index == a.size();
    }
    return a.dump() == b.dump();
}

bool is_same_call(const common_chat_tool_call & a, const common_chat_tool_call & b) {
    return a.name == b.name && a.id == b.id && are_equal(common_json::parse(a.arguments), common_json::parse(b.arguments));
}

// Templates trim a message's texts.
bool is_same_message(const common_chat_msg & a, const common_chat_msg & b) {
    return !a.empty() && string_strip(a.content) == string_strip(b.content) && string_strip(a.reasoning_content) == string_strip(b.reasoning_content) &&
        std::equal(a.tool_calls.begin(), a.tool_calls.end(), b.tool_calls.begin(), b.tool_calls.end(), is_same_call);
}

bool says_the_same(const void * user, const int32_t * written, int n_written, int n_before, const int32_t * rendered, int n_rendered) {
    const ReplyParser & parser = *static_cast<const ReplyParser *>(user);
    const std::string before = spelled(parser, written, n_before).text;
    const common_chat_input again = spelled(parser, rendered, n_rendered);
    if (!string_starts_with(again.text, before)) {
        return false;
    }
    try {
        common_chat_session first = *parser.session, second = *parser.session;
        return is_same_message(first.finish(spelled(parser, written + n_before, n_written - n_before)), second.finish(again.substr(before.size())));
    } catch (const std::exception &) { // one of them is no message at all
        return false;
    }
}

} // namespace

lh_reply_parser ReplyParser::for_prompt_cache() const {
    return { says_the_same, this };
}

} // namespace lh
