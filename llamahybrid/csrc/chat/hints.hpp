#pragma once

#include "chat.h"

namespace lh {

// A tool that is not strict may have a schema that no grammar can be made of. This takes out the parameters' limits
// that are the cause, and returns whether there were any.
bool loosen_schemas(std::vector<common_chat_tool> & tools);

} // namespace lh
