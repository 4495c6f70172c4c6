#pragma once

#include "chat.h"

// One reply: its prompt, its constraints, and the parser of what the model writes.
struct lh_chat {
    common_chat_session session;
    common_chat_input unparsed;
    common_chat_msg reported;
};
