// What the CPU's op needs to know of a MoE layer that llama.cpp is building.
#pragma once

#include "cpu/miss_op.hpp"
#include "llama-moe-cache.h"

#include <functional>
#include <optional>

namespace lh {

// Which of the two clamps an architecture uses is read from llama.cpp's own nodes, `hits`, if given.
std::optional<Activation> activation_of(const llm_graph_context & g, const llama_moe_cache_layer & layer, const ggml_tensor * hits);

std::vector<ggml_tensor *> matrices_of(const llama_moe_cache_layer & layer);

// Why the op cannot multiply this matrix, or null.
const char * obstacle_to_miss_op(const llm_graph_context & g, ggml_tensor * w);

// Without the down bias. `host_values` gives a bias or a scale as the CPU can read it.
ExpertWeights describe_experts(const llm_graph_context & g, const llama_moe_cache_layer & layer, const ggml_tensor * hits,
                               const InstructionSet & set, const std::function<const float *(const ggml_tensor *)> & host_values);

// Gives the hint of routing_hint.hpp to the products that follow `slots` in a graph, which ends with their weighted sum.
void hint_products(ggml_cgraph * graph, const ggml_tensor * slots, ggml_tensor * routed_ids, int32_t n_experts);

bool in_host_memory(const ggml_tensor * tensor);

// Whether the device takes experts from host memory for such a batch. A remote one, for instance, never does.
bool offloads(ggml_backend_t backend, const ggml_tensor * experts, int64_t n_tokens);

} // namespace lh
