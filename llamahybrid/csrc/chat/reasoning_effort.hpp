#pragma once

#include "chat.h"

namespace lh {

// "none" turns thinking off, another level reaches the template, and an empty one changes nothing.
// Throws std::invalid_argument for a level that is unknown, or that the template refuses.
void apply_reasoning_effort(const std::string & effort, const common_chat_templates * templates, common_chat_templates_inputs & inputs);

} // namespace lh
