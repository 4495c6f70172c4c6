#pragma once

#include "common.h"

namespace lh {

// Makes a drafter's sequence end where the prompt cache has left the model's: after `text`. Its first `n_valid` positions are of that text.
void bring_drafter_to(const llama_tokens & text, int n_valid, llama_context * drafter, int sequence, const common_params_speculative & params);

} // namespace lh
