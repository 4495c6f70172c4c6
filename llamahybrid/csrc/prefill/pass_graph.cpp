#include "prefill/pass_graph.hpp"

#include "cache/expert_layer.hpp"
#include "graph/split_graph.hpp"
#include "graph/views.hpp"
#include "llama-graph.h"
#include "llama-model.h"

#include <algorithm>
#include <stdexcept>

namespace lh {

namespace {

// Stands in for the context's cache while llama.cpp builds the graph.
class Cutter final : public llama_moe_cache {
public:
    Cutter(CpuExperts & experts, Transits & transits, std::vector<Cut> & cuts) :
        experts_(experts), cache_(dynamic_cast<HybridCache *>(&experts)), transits_(transits), cuts_(cuts) {}

    ggml_tensor * build_whole_layer(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const override {
        ggml_tensor * sum = experts_.build_whole_layer(g, from, ids);
        const bool on_disk = experts_.ram_cache() && experts_.ram_cache()->layer_of(from.down_exps) >= 0;
        if (on_disk && !(cache_ && cache_->get_experts(from.down_exps))) {
            // The last layer has no tokens in a ubatch that wants no logits, and must be cut all the same.
            cut_at(g, from, sum ? sum : ggml_cont(g.ctx0, ids), g.backend_cpu);
        }
        return sum;
    }

    llama_moe_cache_lookup build_lookup(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const override {
        if (!cache_ || !cache_->can_serve(g, from, ids)) {
            return {};
        }
        const int gpu = cache_->layout().gpu_of_layer(from.il);
        ggml_backend_t backend = cache_->store(gpu)->backend();
        ggml_tensor * routed = ggml_cont(g.ctx0, ids); // the ids are a view of all the experts, sorted
        ggml_build_forward_expand(g.gf, routed);

        ggml_tensor * slots = ggml_new_tensor_2d(g.ctx0, GGML_TYPE_I32, ids->ne[0], ids->ne[1]);
        Cut & cut = cut_at(g, from, ggml_cont(g.ctx0, slots), backend);
        cut.gpu = gpu;
        cut.input = from.input;
        cut.ids = routed;
        cut.weights = from.weights;
        cut.slots = ggml_format_name(slots, "ffn_moe_slots-%d", from.il);
        return { from.il, ggml_reshape_2d(g.ctx0, cut.first_node, ids->ne[0], ids->ne[1]), nullptr };
    }

    ggml_tensor * get_experts(const ggml_tensor * w) const override {
        return transits_.at(cuts_.back().gpu).stand_in(cuts_.back().layer, w);
    }

    ggml_tensor * on_device(ggml_tensor * tensor) const override { return cache_->on_device(tensor); }

    ggml_tensor * add_misses(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor *, ggml_tensor * hits) const override {
        Cut & cut = cuts_.back();
        cut.experts = cache_->describe(g, from, hits);
        hint_products(g.gf, cut.first_node, cut.ids, cache_->layout().n_expert);
        cut.misses = ggml_format_name(ggml_new_tensor_2d(g.ctx0, GGML_TYPE_F32, hits->ne[0], 1 + hits->ne[1]), "ffn_moe_misses-%d", from.il);
        cut.miss_rows = ggml_format_name(ggml_new_tensor_1d(g.ctx0, GGML_TYPE_I32, hits->ne[1]), "ffn_moe_miss_rows-%d", from.il);
        ggml_tensor * misses = ggml_get_rows(g.ctx0, cut.misses, cut.miss_rows), * sum = ggml_add(g.ctx0, hits, misses);
        for (ggml_tensor * node : { misses, sum }) {
            ggml_backend_sched_set_tensor_backend(g.sched, node, cache_->store(cut.gpu)->backend());
        }
        return sum;
    }

private:
    Cut & cut_at(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * node, ggml_backend_t backend) const {
        node->flags |= STARTS_SPLIT;
        ggml_backend_sched_set_tensor_backend(g.sched, node, backend);
        ggml_build_forward_expand(g.gf, node);
        return cuts_.emplace_back(Cut{ from.il, node });
    }

    CpuExperts & experts_;
    HybridCache * cache_;
    Transits & transits_;
    std::vector<Cut> & cuts_;
};

bool reads_host_experts(const ggml_tensor * node) {
    const ggml_tensor * experts = node->op == GGML_OP_MUL_MAT_ID && !ggml_is_empty(node) ? node->src[0] : nullptr;
    return experts && in_host_memory(base_of(experts));
}

} // namespace

PassGraph::PassGraph(llm_graph_params params, size_t max_nodes, CpuExperts & experts, Transits & transits, Scratch & scratch, bool dry_run) :
    result_(std::make_unique<llm_graph_result>(max_nodes)) {
    const Cutter cutter(experts, transits, cuts_);
    params.moe_cache = &cutter;
    params.res = result_.get();
    ggml_backend_sched_reset(params.sched);
    ggml_cgraph * graph = params.model->build_graph(params);
    if (!graph) {
        throw std::runtime_error("cannot build the graph of a pass");
    }
    const auto runs_again = [](const Cut & a, const Cut & b) { return a.layer >= b.layer; };
    is_regular_ = !cuts_.empty() && std::adjacent_find(cuts_.begin(), cuts_.end(), runs_again) == cuts_.end() &&
                  std::none_of(graph->nodes, graph->nodes + graph->n_nodes, reads_host_experts);
    if (!is_regular_) {
        return;
    }

    sched_.reset(lh_sched_like(params.sched, 2 * size_t(graph->n_nodes + graph->n_leafs)));
    for (int i = 0; i < graph->n_nodes; ++i) {
        if (ggml_backend_t chosen = ggml_backend_sched_get_tensor_backend(params.sched, graph->nodes[i])) {
            ggml_backend_sched_set_tensor_backend(sched_.get(), graph->nodes[i], chosen);
        }
    }
    ggml_backend_sched_split_graph(sched_.get(), graph);

    std::vector<Placement::Exchanged> exchanged;
    for (size_t i = 0; i < cuts_.size(); ++i) {
        for (ggml_tensor * tensor : { cuts_[i].input, cuts_[i].ids, cuts_[i].weights, cuts_[i].slots, cuts_[i].misses, cuts_[i].miss_rows }) {
            if (tensor) {
                exchanged.push_back({ tensor, int(i) + 1 });
            }
        }
    }
    placement_ = std::make_unique<Placement>(sched_.get(), find_segments(), exchanged, scratch, dry_run);
}

PassGraph::~PassGraph() = default;

// Returns each segment's first node in the split graph.
std::vector<int> PassGraph::find_segments() {
    const ggml_cgraph & graph = *lh_sched_graph(sched_.get()).graph;
    const int n_splits = ggml_backend_sched_get_n_splits(sched_.get());
    std::vector<int> starts = { 0 };
    first_splits_ = { 0 };
    for (int index = 1; index < n_splits && starts.size() <= cuts_.size(); ++index) {
        int n_inputs;
        const ggml_cgraph & split = *lh_sched_split(sched_.get(), index, &n_inputs);
        if (std::count(split.nodes, split.nodes + split.n_nodes, cuts_[starts.size() - 1].first_node)) {
            ggml_tensor ** first = std::find(graph.nodes + starts.back(), graph.nodes + graph.n_nodes, split.nodes[0]);
            starts.push_back(int(first - graph.nodes) - 2 * n_inputs);
            first_splits_.push_back(index);
        }
    }
    if (starts.size() != cuts_.size() + 1) {
        throw std::runtime_error("the scheduler did not split the graph where a pass cuts it");
    }
    first_splits_.push_back(n_splits);
    return starts;
}

ggml_status PassGraph::run(int segment) {
    return lh_sched_compute(sched_.get(), first_splits_[segment], first_splits_[segment + 1]);
}

void PassGraph::name_output_backends(ggml_backend_sched_t to) const {
    ggml_backend_sched_reset(to);
    const ggml_cgraph & graph = *result_->get_gf();
    for (const auto & [tensors, count] : { std::pair(graph.nodes, graph.n_nodes), std::pair(graph.leafs, graph.n_leafs) }) {
        for (int i = 0; i < count; ++i) {
            if (tensors[i]->flags & GGML_TENSOR_FLAG_OUTPUT) {
                ggml_backend_sched_set_tensor_backend(to, tensors[i], ggml_backend_sched_get_tensor_backend(sched_.get(), tensors[i]));
            }
        }
    }
}

} // namespace lh
