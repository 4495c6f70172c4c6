#pragma once

#include "chat.h"

namespace lh {

// common_chat_parse, with each of a call's parameters once. What a whole reply holds beyond the template's format becomes content.
common_chat_msg read_reply(const common_chat_input & reply, bool is_partial, const common_chat_parser_params & params);

} // namespace lh
