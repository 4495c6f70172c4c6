// What the CPU's op needs to know of a MoE layer that llama.cpp is building.
#pragma once

#include "cpu/activation.hpp"
#include "llama-moe-cache.h"

#include <optional>

namespace lh {

// Which of the two clamps an architecture uses is read from llama.cpp's own nodes, `hits`, if given.
std::optional<Activation> activation_of(const llm_graph_context & g, const llama_moe_cache_layer & layer, const ggml_tensor * hits);

std::vector<ggml_tensor *> matrices_of(const llama_moe_cache_layer & layer);

// Why the op cannot multiply this matrix, or null.
const char * obstacle_to_miss_op(const llm_graph_context & g, ggml_tensor * w);

} // namespace lh
