#include "cache/expert_layer.hpp"

#include "ggml-cpp.h"
#include "graph/routing_hint.hpp"
#include "llama-adapter.h"
#include "llama-graph.h"
#include "llama-model.h"

#include <algorithm>

namespace lh {

namespace {

bool has_swiglu_clamp(const ggml_tensor * node, const ggml_tensor * layer_input) {
    for (; node && node != layer_input; node = node->src[node->op == GGML_OP_MUL_MAT_ID ? 1 : 0]) {
        if (node->op == GGML_OP_GLU) {
            return ggml_get_glu_op(node) == GGML_GLU_OP_SWIGLU_CLAMP;
        }
    }
    return false;
}

} // namespace

// Mirrors the switch in llm_graph_context::build_moe_ffn.
std::optional<Activation> activation_of(const llm_graph_context & g, const llama_moe_cache_layer & layer, const ggml_tensor * hits) {
    switch (llm_ffn_op_type(layer.type_op)) {
        case LLM_FFN_SILU:
            if (const float limit = g.hparams.swiglu_clamp_exp[layer.il]; layer.gate_exps && limit > 1e-6f) {
                return Activation{ has_swiglu_clamp(hits, layer.input) ? Activation::SILU_OF_CLAMPED : Activation::CLAMPED_SILU, limit };
            }
            return Activation{ Activation::SILU };
        case LLM_FFN_SWIGLU_OAI_MOE: return Activation{ Activation::SWIGLU_OAI, 7.0f };
        case LLM_FFN_GELU:           return Activation{ Activation::GELU };
        case LLM_FFN_RELU:           return Activation{ Activation::RELU };
        case LLM_FFN_RELU_SQR:       return Activation{ Activation::SQUARED_RELU };
        default:                     return std::nullopt;
    }
}

std::vector<ggml_tensor *> matrices_of(const llama_moe_cache_layer & layer) {
    std::vector<ggml_tensor *> matrices = { layer.gate_up_exps, layer.gate_exps, layer.up_exps, layer.down_exps };
    matrices.erase(std::remove(matrices.begin(), matrices.end(), nullptr), matrices.end());
    return matrices;
}

ExpertWeights describe_experts(const llm_graph_context & g, const llama_moe_cache_layer & layer, const ggml_tensor * hits,
                               const InstructionSet & set, const std::function<const float *(const ggml_tensor *)> & host_values) {
    const auto matrix = [&](const ggml_tensor * w, const ggml_tensor * bias, int64_t first_row) {
        const auto values = [&](const ggml_tensor * tensor) { return tensor ? host_values(tensor) : nullptr; };
        return w ? ExpertMatrix{ w, kernel_for(set, w->type), first_row, values(bias), values(g.model.get_w_scale(w)) } : ExpertMatrix{};
    };
    const ggml_tensor * merged = layer.gate_up_exps;
    return {
        merged ? matrix(merged, layer.gate_up_exps_b, 0) : matrix(layer.gate_exps, layer.gate_exps_b, 0),
        merged ? matrix(merged, layer.gate_up_exps_b, merged->ne[1] / 2) : matrix(layer.up_exps, layer.up_exps_b, 0),
        matrix(layer.down_exps, nullptr, 0),
        *activation_of(g, layer, hits),
        layer.weight_before_ffn,
    };
}

void hint_products(ggml_cgraph * graph, const ggml_tensor * slots, ggml_tensor * routed_ids, int32_t n_experts) {
    for (int i = ggml_graph_n_nodes(graph) - 1; ggml_graph_node(graph, i) != slots; --i) {
        if (ggml_tensor * node = ggml_graph_node(graph, i); node->op == GGML_OP_MUL_MAT_ID && node->src[2]->view_src == slots) {
            hint_routing(node, routed_ids, n_experts);
        }
    }
}

bool in_host_memory(const ggml_tensor * tensor) {
    return tensor->buffer && ggml_backend_buffer_is_host(tensor->buffer);
}

bool offloads(ggml_backend_t backend, const ggml_tensor * experts, int64_t n_tokens) {
    const ggml_context_ptr ctx(ggml_init({ 4 * ggml_tensor_overhead(), nullptr, /* no_alloc */ true }));
    ggml_tensor * op = ggml_mul_mat_id(ctx.get(), ggml_dup_tensor(ctx.get(), experts),
                                       ggml_new_tensor_3d(ctx.get(), GGML_TYPE_F32, experts->ne[0], 1, n_tokens),
                                       ggml_new_tensor_2d(ctx.get(), GGML_TYPE_I32, 1, n_tokens));
    return ggml_backend_offload_op(backend, op);
}

const char * obstacle_to_miss_op(const llm_graph_context & g, ggml_tensor * w) {
    for (const auto & [adapter, scale] : *g.loras) {
        if (adapter->get_weight(w)) {
            return "a LoRA adapts its experts";
        }
    }
    if (g.hdmd && g.hdmd->rot.count(w)) {
        return "its experts are Hadamard-rotated";
    }
    return ggml_row_kernel(w->type).dot ? nullptr : "the CPU has no kernel for its experts' type";
}

} // namespace lh
