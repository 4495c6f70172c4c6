#pragma once

#include "llama-moe-cache.h"

struct llama_cparams;

struct llama_memory_i;

namespace lh {

// The hybrid cache if the model's options ask for it, else llama.cpp's own.
llama_moe_cache_ptr make_moe_cache(const llama_model & model, const llama_cparams & cparams, llama_memory_i * memory,
                                   const std::vector<ggml_backend_t> & backends,
                                   const std::vector<ggml_backend_buffer_type_t> & bufts);

// In place of a cache.
llama_moe_cache_ptr make_cpu_experts(const llama_model & model, const llama_cparams & cparams);

// A large batch is a prompt, which wants few logits, and their VRAM is better spent on the hybrid cache.
// A batch that wants more makes the buffer grow.
uint32_t outputs_to_reserve(const llama_moe_cache * cache, const llama_cparams & cparams, uint32_t n_tokens);

} // namespace lh
