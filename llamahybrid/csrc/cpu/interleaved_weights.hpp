// Without a GPU, a MoE model's dense matrices get a copy with interleaved rows, which our matrix product reads instead.
// The mapped file's pages are released, so the RAM holds the weights once, and any other op can still read them there.
#pragma once

#include "ggml.h"

#include <cstring>
#include <memory>

struct llama_model;
struct llama_model_loader;

namespace lh {

// Returns the memory of the copies, which the model keeps.
std::shared_ptr<void> interleave_weights(const llama_model & model, const llama_model_loader & loader);

// A leaf has no other use for its parameters, whereas `extra` belongs to its backend.
inline void set_interleaved_copy(ggml_tensor * weights, const char * copy) {
    std::memcpy(weights->op_params, &copy, sizeof(copy));
}

// Null if there is none.
inline const char * interleaved_copy_of(const ggml_tensor * weights) {
    const char * copy = nullptr;
    if (weights->op == GGML_OP_NONE) {
        std::memcpy(&copy, weights->op_params, sizeof(copy));
    }
    return copy;
}

} // namespace lh
