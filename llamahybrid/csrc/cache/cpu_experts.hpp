// A cache of nothing, for a context that has no other: the miss op takes all the experts that run on the CPU.
#pragma once

#include "cpu/miss_op.hpp"
#include "llama-moe-cache.h"

#include <set>

namespace lh {

class CpuExperts : public llama_moe_cache {
public:
    ggml_tensor * build_whole_layer(const llm_graph_context & g, const llama_moe_cache_layer & from, ggml_tensor * ids) const override;

    ggml_tensor * get_experts(const ggml_tensor *) const override { return nullptr; }
    llama_moe_cache_lookup build_lookup(const llm_graph_context &, const llama_moe_cache_layer &, ggml_tensor *) const override { return {}; }
    bool copy(ggml_backend_t, const ggml_tensor *, ggml_tensor *, ggml_cgraph *) override { return false; }
    int64_t copy_experts(ggml_backend_t, const ggml_tensor *, ggml_tensor *, int64_t, int64_t) override { return 0; }
    std::map<ggml_backend_buffer_type_t, size_t> memory_breakdown() const override { return {}; }
    totals get_totals() const override { return {}; }

    // Null while all the experts are in memory.
    virtual RamCache * ram_cache() const { return nullptr; }
    // Logs a read's failure, after which no batch succeeds.
    bool disk_has_failed() const;

    // For prompts that run layer by layer. A pass takes the place of begin_ubatch() and end_ubatch() for all its ubatches.
    virtual bool gains_by_passes() const { return false; }
    virtual void begin_pass(int /* n_tokens */, int /* n_outputs */) {}
    virtual void end_pass() {}
    MissOp & miss_op() { return miss_op_; }

protected:
    // Says where the layer's experts are, if on disk.
    void locate(ExpertWeights & weights) const;
    // After the op of a layer whose experts are on disk.
    virtual void routed(int /* layer */, const MissOp::Operand & /* ids */) {}

    InstructionSet instruction_set_ = chosen_instruction_set();
    mutable MissOp miss_op_;

private:
    struct WholeLayer {
        CpuExperts * owner;
        ExpertWeights weights;
        std::vector<int32_t> no_slots;
    };

    static void run(ggml_tensor * out, int thread, int n_threads, void * user_data);

    mutable std::map<const ggml_tensor *, WholeLayer> whole_layers_;
    mutable std::set<int> left_to_the_mapping_;
};

} // namespace lh
