#pragma once

#include "chat.h"

namespace lh {

// common_chat_templates_apply, with the request's texts kept as text, and a grammar that obeys tool_choice and response_format together.
common_chat_params apply_template(const common_chat_templates * templates, const llama_vocab * vocab, common_chat_templates_inputs inputs);

} // namespace lh
