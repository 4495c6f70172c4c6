#pragma once

#include "ggml-backend.h"

struct llama_hparams;

namespace lh {

// Whether these are weights that our ops read in place, and `buft` would repack.
bool spares_repacking(const llama_hparams & hparams, const ggml_tensor * weights, ggml_op op, ggml_backend_dev_t device, ggml_backend_buffer_type_t buft);

} // namespace lh
