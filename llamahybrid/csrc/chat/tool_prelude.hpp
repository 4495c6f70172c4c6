// llama.cpp learns a model's way of calling tools from how its template writes past calls. A template that
// writes none is taught one by a prelude: a marker, then a JSON list. The result serves as its tool_use template.
#pragma once

#include "chat.h"

namespace lh {

// The source of that template; empty if `own` writes calls itself.
std::string with_tool_prelude(const common_chat_template & own);

bool has_tool_prelude(const std::string & source);

// The prelude's marker, and the tokens that stand for it in a reply: a model may have been trained on another spelling.
constexpr const char * TOOL_MARKER = "<tool_call>";
std::set<llama_token> tool_marker_tokens(const llama_vocab * vocab);

// Whether a conversation without tools needs this template all the same, for its past calls. It may be null.
bool needs_tool_prelude(const common_chat_template * tool_use, const std::vector<common_chat_msg> & messages);

} // namespace lh
