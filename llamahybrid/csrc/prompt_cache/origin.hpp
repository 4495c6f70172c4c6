// What a prompt's keys and values depend on beside its tokens. Pieces of another origin are never found.
#pragma once

#include "prompt_cache/context_memory.hpp"

#include <string>

struct llama_adapter_lora;

namespace lh {

// `weights` names the model's weights, and the settings that its context does not tell.
Key origin_of(const llama_context * ctx, const ContextMemory & memory, const std::string & weights);

// With the context's control vector. It is 0 for none at all.
uint64_t hash_adapters(const llama_context * ctx, const std::vector<std::pair<llama_adapter_lora *, float>> & loras);

} // namespace lh
