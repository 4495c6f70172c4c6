#pragma once

#include "llama-moe-cache.h"

struct llama_cparams;

namespace lh {

// The hybrid cache if this thread's options (lh_use_options) ask for it, else llama.cpp's own.
llama_moe_cache_ptr make_moe_cache(const llama_model & model, const llama_cparams & cparams,
                                   const std::vector<ggml_backend_t> & backends,
                                   const std::vector<ggml_backend_buffer_type_t> & bufts);

} // namespace lh
