#pragma once

#include "chat.h"
#include "chat/answer.hpp"
#include "chat/reply_parser.hpp"

// One reply: its prompt, its constraints, and the parser of what the model writes.
struct lh_chat {
    common_chat_session session;
    lh::AnswerFinder answer;
    common_chat_input unparsed;
    common_chat_msg reported;
    lh::ReplyParser parser;
};
