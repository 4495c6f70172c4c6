#pragma once

// What llama-server's conversions of OpenAI's and Anthropic's requests would refuse or drop.
// A tidy_ function throws std::invalid_argument, naming the field, for what cannot be obeyed.

#include "chat.h"

namespace lh {

common_json tidy_completion_request(common_json body);
common_json tidy_responses_request(common_json body);
common_json tidy_anthropic_request(common_json body);

// How many of a prompt's last tokens the next prompt may not share: those that open the assistant's turn.
inline int reply_header_size(const common_chat_msg_spans & turns) {
    constexpr size_t LEAST = 4, MOST = 64; // a longer one is a message to be continued
    const bool opens_reply = !turns.spans.empty() && turns.spans.back().role == COMMON_CHAT_ROLE_ASSISTANT && turns.spans.back().len <= MOST;
    return int(opens_reply && turns.spans.back().len > LEAST ? turns.spans.back().len : LEAST);
}

} // namespace lh
