// A cached layer's graph has three splits:
//   device: ... attention, router        then the input, ids and weights start for the host, as one copy
//   device: slot lookup, hits, shared expert
//   CPU:    misses                       queued for the device, whose next split adds them
// The hits are llama.cpp's own nodes in their own order, so that backends fuse them as usual.
#include "cache/hybrid_cache.hpp"

#include "base/log.hpp"
#include "cache/expert_layer.hpp"
#include "graph/tensor_marks.hpp"
#include "llama-graph.h"
#include "llama-model.h"

namespace lh {

namespace {

const char * obstacle_in_matrix(const llm_graph_context & g, const DeviceStore & store, ggml_tensor * w, ggml_tensor * ids, bool is_down) {
    if (const char * obstacle = obstacle_to_miss_op(g, w)) {
        return obstacle;
    }
    ggml_tensor * input = ggml_new_tensor_3d(g.ctx0, GGML_TYPE_F32, w->ne[0], is_down ? ids->ne[0] : 1, ids->ne[1]);
    const bool supported = ggml_backend_supports_op(store.backend(), ggml_mul_mat_id(g.ctx0, store.stand_in(w), input, ids));
    return supported ? nullptr : "the device cannot multiply its experts' type";
}

// One gather: position k of every token reads column k of the layer's map. The map is broadcast
// over the tokens by a zero stride, as devices have neither a repeat nor an add for I32.
ggml_tensor * look_up_slots(ggml_context * ctx, ggml_tensor * map, int layer, ggml_tensor * ids) {
    const int64_t n_used = ids->ne[0], n_tokens = ids->ne[1];
    ggml_tensor * columns = ggml_view_3d(ctx, map, 1, map->ne[1], n_used, map->nb[1], map->nb[0], layer * map->nb[2]);
    columns->ne[3] = n_tokens;
    columns->nb[3] = 0;
    return ggml_get_rows(ctx, columns, ggml_view_3d(ctx, ids, 1, n_used, n_tokens, ids->nb[0], ids->nb[1], 0));
}

} // namespace

ggml_tensor * HybridCache::build_whole_layer(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const {
    return ram_ && !layer_of_.count(from.down_exps) ? CpuExperts::build_whole_layer(g, from, ids) : nullptr;
}

ggml_tensor * HybridCache::get_experts(const ggml_tensor * w) const {
    const auto found = layer_of_.find(w);
    return found == layer_of_.end() ? nullptr : found->second->store->stand_in(w);
}

ggml_tensor * HybridCache::on_device(ggml_tensor * tensor) const {
    ggml_tensor * copy = get_experts(tensor);
    return copy ? copy : tensor;
}

const char * HybridCache::obstacle_in(const Layer & layer, const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const {
    const char * obstacle = from.post_exp_norm ? "each expert's output is normalised" :
        !activation_of(g, from, nullptr) ? "the CPU's op lacks its activation function" : nullptr;
    for (ggml_tensor * w : matrices_of(from)) {
        if (!obstacle) {
            obstacle = layer.store->stand_in(w) ? obstacle_in_matrix(g, *layer.store, w, ids, w == from.down_exps) : "it shares expert tensors with another layer";
        }
        if (const ggml_tensor * scale = g.model.get_w_scale(w); scale && !layer.biases_and_scales.count(scale)) {
            obstacle = "its expert scales are not F32";
        }
    }
    for (const ggml_tensor * bias : { from.gate_up_exps_b, from.gate_exps_b, from.up_exps_b }) {
        if (bias && !layer.biases_and_scales.count(bias)) {
            obstacle = "its expert biases are not F32";
        }
    }
    return obstacle;
}

bool HybridCache::can_serve(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const {
    const auto found = layer_of_.find(from.down_exps);
    return found != layer_of_.end() && found->second->index == from.il && ids->ne[0] <= layout_.n_used && !obstacle_in(*found->second, g, from, ids);
}

llama_moe_cache_lookup HybridCache::build_lookup(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const {
    const auto found = layer_of_.find(from.down_exps);
    if (found == layer_of_.end() || ids->ne[1] == 0 || ids->ne[1] > found->second->max_tokens || ids->ne[0] > layout_.n_used) {
        return {};
    }
    Layer & layer = *found->second;
    ggml_tensor * slots = look_up_slots(g.ctx0, layer.store->slot_map(), layer.index, ids);
    const char * obstacle = ggml_backend_supports_op(layer.store->backend(), slots) ? obstacle_in(layer, g, from, ids) : "the device cannot look up slots";
    if (obstacle) {
        if (layer.obstacles.insert(obstacle).second && !dry_run_) {
            warn("layer " + std::to_string(layer.index) + " runs its experts on the CPU: " + obstacle);
        }
        return {};
    }

    layer.in_graph = true;
    layer.lookup = slots;
    layer.misses = nullptr;
    if (layer.offloads_batch(ids->ne[1])) {
        layer.weights = describe(g, from, nullptr);
        ggml_build_forward_expand(g.gf, layer.misses = build_misses(layer, g, from, ids));
    }
    slots->flags |= STARTS_SPLIT;
    ggml_backend_sched_set_tensor_backend(g.sched, slots, layer.store->backend());
    g.cb(slots, "ffn_moe_slots", from.il);
    ggml_build_forward_expand(g.gf, slots);
    // CUDA fuses adjacent nodes only, and these views would otherwise fall between gate and up.
    for (ggml_tensor * w : matrices_of(from)) {
        ggml_build_forward_expand(g.gf, layer.store->stand_in(w));
    }
    return { from.il, ggml_reshape_2d(g.ctx0, slots, ids->ne[0], ids->ne[1]), nullptr };
}

std::string HybridCache::why_idle() const {
    std::string reason = layout_.pools.empty() ? "" : "llama.cpp does not route its experts in the usual way";
    for (const auto & layer : layers_) {
        if (layer->in_graph) {
            return "";
        }
        reason = layer->obstacles.empty() ? reason : *layer->obstacles.begin();
    }
    return reason;
}

// The down bias is absent here: the device adds it for every selected expert, resident or not.
ExpertWeights HybridCache::describe(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * hits) const {
    const Layer & layer = *layer_of_.at(from.down_exps);
    ExpertWeights weights = describe_experts(g, from, hits, instruction_set_, [&](const ggml_tensor * tensor) { return layer.biases_and_scales.at(tensor).data(); });
    locate(weights);
    return weights;
}

ggml_tensor * HybridCache::build_misses(Layer & layer, const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const {
    const MissOp::Operands operands = layer.store->bundle(g.ctx0, layer.index, { from.input, ids, from.weights });
    ggml_tensor * misses = miss_op_.build(g.ctx0, layer.weights, operands, compute_misses, static_cast<HostSteps *>(&layer));
    misses->flags |= HAS_HOST_STEPS | STARTS_SPLIT * layer.offloads_batch(ids->ne[1]);
    layer.store->place_misses(misses);
    if (ids->ne[1] < LH_OFFLOAD_BATCH) { // each layer's copy keeps its device memory, too much for a large batch
        misses->flags |= SENT_WITHOUT_WAITING;
    }
    ggml_backend_sched_set_tensor_backend(g.sched, misses, g.backend_cpu);
    g.cb(misses, "ffn_moe_misses", from.il);
    return misses;
}

ggml_tensor * HybridCache::add_misses(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids, ggml_tensor * hits) const {
    Layer & layer = *layer_of_.at(from.down_exps);
    layer.weights = describe(g, from, hits);
    hint_products(g.gf, layer.lookup, ids, layout_.n_expert);
    ggml_tensor * sum = ggml_add(g.ctx0, hits, layer.misses ? layer.misses : build_misses(layer, g, from, ids));
    ggml_backend_sched_set_tensor_backend(g.sched, sum, layer.store->backend());
    return sum;
}

} // namespace lh
