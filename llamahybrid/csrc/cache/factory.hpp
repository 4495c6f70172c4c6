#pragma once

#include "llama-moe-cache.h"

struct llama_cparams;
struct llama_hparams;

namespace lh {

// The hybrid cache if this thread's options (lh_use_options) ask for it, else llama.cpp's own.
llama_moe_cache_ptr make_moe_cache(const llama_model & model, const llama_cparams & cparams,
                                   const std::vector<ggml_backend_t> & backends,
                                   const std::vector<ggml_backend_buffer_type_t> & bufts);

// In place of a cache.
llama_moe_cache_ptr make_cpu_experts(const llama_model & model, const llama_cparams & cparams);

// Whether these are experts that our op reads in place, and `buft` would repack.
bool spares_repacking(const llama_hparams & hparams, const ggml_tensor * weights, ggml_op op, ggml_backend_dev_t device, ggml_backend_buffer_type_t buft);

// A large batch is a prompt, which wants few logits, and their VRAM is better spent on the hybrid cache.
// A batch that wants more makes the buffer grow.
uint32_t outputs_to_reserve(const llama_moe_cache * cache, const llama_cparams & cparams, uint32_t n_tokens);

} // namespace lh
