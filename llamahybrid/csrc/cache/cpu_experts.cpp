#include "cache/cpu_experts.hpp"

#include "base/log.hpp"
#include "cache/expert_layer.hpp"
#include "cache/repacking.hpp"
#include "disk/ram_cache.hpp"
#include "llama-graph.h"
#include "llama-model.h"

#include <algorithm>

namespace lh {

namespace {

bool goes_to_a_gpu(const llm_graph_context & g, const ggml_tensor * experts, int64_t n_tokens) {
    for (int i = 0; g.cparams.op_offload && i < ggml_backend_sched_get_n_backends(g.sched); ++i) {
        if (offloads(ggml_backend_sched_get_backend(g.sched, i), experts, n_tokens)) {
            return true;
        }
    }
    return false;
}

bool suits_miss_op(const llm_graph_context & g, const llama_moe_cache_layer & layer) {
    std::vector<const ggml_tensor *> biases_and_scales = { layer.gate_up_exps_b, layer.gate_exps_b, layer.up_exps_b, layer.down_exps_b };
    for (ggml_tensor * w : matrices_of(layer)) {
        if (!in_host_memory(w) || obstacle_to_miss_op(g, w)) {
            return false;
        }
        biases_and_scales.push_back(g.model.get_w_scale(w));
    }
    const auto activation = activation_of(g, layer, nullptr);
    // Only llama.cpp's own nodes tell on which side of SiLU a model clamps.
    return activation && activation->kind != Activation::CLAMPED_SILU && !layer.post_exp_norm && layer.input->type == GGML_TYPE_F32 &&
           std::all_of(biases_and_scales.begin(), biases_and_scales.end(), [](const ggml_tensor * t) { return !t || (in_host_memory(t) && t->type == GGML_TYPE_F32); });
}

} // namespace

// Experts on disk never go to a GPU: llama.cpp would take them from the mapping.
ggml_tensor * CpuExperts::build_whole_layer(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const {
    const std::vector<ggml_tensor *> matrices = matrices_of(from);
    const bool on_disk = ram_cache() && ram_cache()->layer_of(from.down_exps) >= 0;
    const bool gains = std::any_of(matrices.begin(), matrices.end(), [&](const ggml_tensor * w) { return instruction_set_.own(w->type).dot; });
    if (ids->ne[1] == 0 || !(on_disk || (gains && !goes_to_a_gpu(g, from.down_exps, ids->ne[1])))) {
        return nullptr;
    }
    if (!suits_miss_op(g, from)) {
        if (on_disk && !g.model.no_alloc() && left_to_the_mapping_.insert(from.il).second) {
            warn("layer " + std::to_string(from.il) + " needs llama.cpp's own ops, which read its experts through the mapping, outside moe_ram_mib");
        }
        return nullptr;
    }
    const auto values = [](const ggml_tensor * tensor) { return static_cast<const float *>(tensor->data); };
    WholeLayer & layer = whole_layers_[from.down_exps];
    layer.owner = const_cast<CpuExperts *>(this); // llama.cpp builds graphs through a const cache, and runs them through the same
    layer.no_slots.assign(from.down_exps->ne[2], -1);
    layer.weights = describe_experts(g, from, nullptr, instruction_set_, values);
    layer.weights.down.bias = from.down_exps_b ? values(from.down_exps_b) : nullptr;
    locate(layer.weights);
    ggml_tensor * sum = miss_op_.build(g.ctx0, layer.weights, { from.input, ids, from.weights }, run, &layer);
    ggml_backend_sched_set_tensor_backend(g.sched, sum, g.backend_cpu);
    ggml_build_forward_expand(g.gf, sum);
    return sum;
}

void CpuExperts::locate(ExpertWeights & weights) const {
    if (RamCache * ram = ram_cache(); ram && (weights.ram_layer = ram->layer_of(weights.down.tensor)) >= 0) {
        weights.ram = ram;
        ram->in_graph = true;
    }
}

bool CpuExperts::disk_has_failed() const {
    const std::string failure = ram_cache() ? ram_cache()->failure() : "";
    if (!failure.empty()) {
        LLAMA_LOG_ERROR("%s\n", failure.c_str());
    }
    return !failure.empty();
}

void CpuExperts::run(ggml_tensor * out, int thread, int n_threads, void * user_data) {
    const WholeLayer & layer = *static_cast<WholeLayer *>(user_data);
    layer.owner->miss_op_.run(layer.weights, layer.no_slots.data(), out, n_threads);
    if (thread == 0 && layer.weights.ram) {
        layer.owner->routed(layer.weights.ram_layer, MissOp::operand(out, MissOp::IDS));
    }
}

bool spares_repacking(const llama_hparams & hparams, const ggml_tensor * weights, ggml_op op, ggml_backend_dev_t device, ggml_backend_buffer_type_t buft) {
    const bool clamps = std::any_of(hparams.swiglu_clamp_exp.begin(), hparams.swiglu_clamp_exp.end(), [](float limit) { return limit > 0; });
    const bool repacks = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU && !ggml_backend_buft_is_host(buft);
    const bool is_ours = op == GGML_OP_MUL_MAT_ID ? !clamps : op == GGML_OP_MUL_MAT && ggml_is_matrix(weights) && MULTIPLIES_DENSE_WEIGHTS_IN_PLACE;
    return is_ours && repacks && chosen_instruction_set().own(weights->type).dot;
}

} // namespace lh
