// Tells the prompt cache whether a reply, as a template renders it, is the message that the model wrote.
#pragma once

#include "chat.h"
#include "llamahybrid.h"

#include <set>

namespace lh {

struct ReplyParser {
    const common_chat_session * session; // that has not been fed
    const llama_vocab * vocab;
    std::set<llama_token> marker_tokens; // see tool_prelude.hpp

    // It points to this.
    lh_reply_parser for_prompt_cache() const;
};

} // namespace lh
