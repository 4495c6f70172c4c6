#pragma once

#include "chat.h"

namespace lh {

// Throws unless the role is one of OpenAI's or the template names it. Many templates would show any word as a role.
void check_role(const std::string & role, size_t index, const std::string & template_source);

// Applies the template, after rewriting the turns that it would refuse or leave out. `inputs` keeps the rewriting.
common_chat_params apply_fitted(const common_chat_templates * templates, common_chat_templates_inputs & inputs);

} // namespace lh
