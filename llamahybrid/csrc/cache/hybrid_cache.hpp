// The hybrid expert cache: the device computes the experts it holds while the CPU computes the rest.
// hybrid_cache.cpp has what happens at each batch, layer_graph.cpp what a layer's graph looks like,
// graph_order.cpp the order of its nodes, and lending.cpp how it lends its slots.
#pragma once

#include "cache/cpu_experts.hpp"
#include "cache/device_store.hpp"
#include "cache/kv_in_slots.hpp"
#include "cache/profile_keeper.hpp"
#include "graph/host_steps.hpp"
#include "policy/prefill_split.hpp"

#include <set>

struct llama_cparams;

namespace lh {

struct LayerCounts {
    uint64_t hits = 0;
    uint64_t misses = 0;
};

class HybridCache : public CpuExperts, public SlotLender {
public:
    HybridCache(const llama_model & model, const llama_cparams & cparams, llama_memory_i * memory, std::vector<Gpu> gpus, const lh_options & options);
    ~HybridCache() override;

    ggml_tensor * build_whole_layer(const llm_graph_context & g, const llama_moe_cache_layer & layer, ggml_tensor * ids) const override;
    ggml_tensor * get_experts(const ggml_tensor * w) const override;
    ggml_tensor * on_device(ggml_tensor * tensor) const override;
    llama_moe_cache_lookup build_lookup(const llm_graph_context & g, const llama_moe_cache_layer & layer, ggml_tensor * ids) const override;
    ggml_tensor * add_misses(const llm_graph_context & g, const llama_moe_cache_layer & layer, ggml_tensor * ids, ggml_tensor * hits) const override;
    void order_graph(ggml_cgraph * graph) const override;

    bool uses_batch_threads(uint32_t n_tokens) const override { return n_tokens >= LH_OFFLOAD_BATCH; }
    void begin_ubatch(const llama_ubatch & ubatch, uint32_t n_outputs) override;
    void count_offloaded(const ggml_tensor * w, const ggml_tensor * ids, const int32_t * data) override;
    int64_t copy_experts(ggml_backend_t backend, const ggml_tensor * w, ggml_tensor * dst, int64_t expert, int64_t last) override;
    bool end_ubatch() override;

    std::map<ggml_backend_buffer_type_t, size_t> memory_breakdown() const override;
    totals get_totals() const override;
    RamCache * ram_cache() const override { return ram_.get(); }
    int n_layers() const { return int(layers_.size()); }
    LayerCounts counts(int layer) const { return layers_[layer]->counts; }
    LayerCounts last_counts() const { return last_counts_; } // of all the layers, in the last ubatch
    int n_resident(int layer) const;
    std::string why_idle() const; // empty if the graphs built so far use the cache

    void finish_uploads() override;
    void withdraw(int pool, const std::vector<int> & slots) override;
    void restore(int pool, const std::vector<int> & slots) override;
    void write_maps() override;
    ggml_tensor * bank(int pool, size_t part) const override;

    // What a pass needs: see prefill/pass.hpp. The GPUs' maps are out of date until it ends.
    bool gains_by_passes() const override;
    void begin_pass(int n_tokens, int n_outputs) override;
    void end_pass() override;
    void upload(ExpertId id, const std::vector<ggml_tensor *> & banks, int slot);
    bool can_serve(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const;
    ExpertWeights describe(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * hits) const;
    bool is_on_disk(int layer) const { return layers_[layer]->on_disk; }
    const Layout & layout() const { return layout_; }
    Policy & policy() { return policy_; }
    DeviceStore * store(int gpu) const { return stores_[gpu].get(); }
    const lh_prefill_rates & rates() const { return rates_; }
    double layer_flops() const { return layer_flops_; }

private:
    struct Layer final : HostSteps {
        HybridCache * cache;
        int index;
        DeviceStore * store = nullptr; // null where not cached
        int max_tokens = 0;
        bool takes_uploads = false;     // for a prompt
        bool offloads_prefill = false;  // see prefill_offload.cpp
        ggml_tensor * misses = nullptr; // of such a batch, while its graph is built
        ggml_tensor * lookup = nullptr; // of its slots, likewise
        ExpertWeights weights;
        std::unordered_map<const ggml_tensor *, std::vector<float>> biases_and_scales; // host copies
        std::vector<int32_t> routed; // this batch's experts, [n_tokens][n_used]
        int n_used = 0;
        LayerCounts counts;
        std::set<std::string> obstacles;
        bool in_graph = false;
        bool on_disk = false;

        void note_routing(const MissOp::Operand & ids);
        void count(const MissOp::Operand & ids);
        bool offloads_batch(int64_t n_tokens) const { return offloads_prefill && n_tokens >= LH_OFFLOAD_BATCH; }
        void on_idle(ggml_tensor * op) override;
        void before(ggml_tensor * op) override;
        bool finish_if_all_hit(ggml_tensor * op) override;
        void after(ggml_tensor * op) override;
    };

    static void compute_misses(ggml_tensor * out, int thread, int n_threads, void * steps);
    void attach_layer(int index, int max_tokens);
    const char * obstacle_in(const Layer & layer, const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const;
    ggml_tensor * build_misses(Layer & layer, const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const;
    void split_misses(Layer & layer, const MissOp::Operand & ids);
    void start_hits(Layer & layer, int64_t n_tokens);
    void wait_for_uploads();
    void map_uploads();
    void unmap_and_queue(const std::vector<Swap> & swaps);
    void flush(bool in_background);
    void swap_now(const std::vector<Swap> & swaps);

    bool dry_run_, frozen_;
    lh_prefill_rates rates_;
    int last_layer_;
    double layer_flops_; // for one token
    Layout layout_;
    KvInSlots kv_;
    Policy policy_;
    std::unique_ptr<RamCache> ram_;
    std::vector<std::unique_ptr<DeviceStore>> stores_; // by GPU; null where it caches nothing
    std::vector<std::unique_ptr<Layer>> layers_;
    std::unordered_map<const ggml_tensor *, Layer *> layer_of_;
    std::unique_ptr<ProfileKeeper> profile_;
    uint64_t uploaded_bytes_ = 0;
    LayerCounts last_counts_;
};

} // namespace lh
