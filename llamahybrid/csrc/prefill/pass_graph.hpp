// A ubatch's graph for a pass. It is cut after each router whose experts are not on the GPU, so that a segment is
//   one layer's experts, and all that follows up to the next layer's router
// Between two segments the host reads the router's choices, and gives the next segment the experts' slots and the CPU's results.
#pragma once

#include "cache/cpu_experts.hpp"
#include "prefill/transit.hpp"

#include <functional>

struct llm_graph_params;
class llm_graph_result;

namespace lh {

struct Cut {
    int layer;
    ggml_tensor * first_node;
    // The rest is for a layer of the hybrid cache.
    int gpu = -1;
    ggml_tensor * input = nullptr, * ids = nullptr, * weights = nullptr; // read by the host
    ggml_tensor * slots = nullptr;
    ggml_tensor * misses = nullptr;    // a row of zeros, and then one for each token that has any
    ggml_tensor * miss_rows = nullptr; // by token
    ExpertWeights experts = {};
};

using Transits = std::map<int, Transit>; // by GPU

class PassGraph {
public:
    // It builds with the context's scheduler, which `params` name, and splits with one of its own.
    PassGraph(llm_graph_params params, size_t max_nodes, CpuExperts & experts, Transits & transits, Scratch & scratch, bool dry_run);
    ~PassGraph();

    // Whether every layer's experts are either on a GPU or behind a cut of their own.
    bool is_regular() const { return is_regular_; }
    const std::vector<Cut> & cuts() const { return cuts_; }
    llm_graph_result & result() { return *result_; }
    Placement & placement() { return *placement_; }

    ggml_status run(int segment);
    // Tells llama.cpp, which reads the outputs through the context's scheduler, where they are.
    void name_output_backends(ggml_backend_sched_t to) const;

private:
    std::vector<int> find_segments();

    std::unique_ptr<llm_graph_result> result_;
    ggml_backend_sched_ptr sched_;
    std::vector<Cut> cuts_;
    std::vector<int> first_splits_; // by segment, and one more
    std::unique_ptr<Placement> placement_;
    bool is_regular_ = false;
};

} // namespace lh
