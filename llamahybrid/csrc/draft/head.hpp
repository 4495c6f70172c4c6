#pragma once

#include "draft/clusters.hpp"

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

struct llama_adapter_lora;
struct llama_context;
struct llama_ubatch;
struct llm_graph_context;

// Takes the place of a drafter's output head. It picks the best token inside the graph, so no
// logits cross PCIe; with clusters, it reads only the likely rows of the head.
struct lh_head {
    lh_head(llama_context * ctx, bool every_row);

    // Called by llama_model::build_graph, before the model's own logits join the graph.
    void replace_logits(llm_graph_context & graph);
    // Called once the graph has been started.
    void collect(ggml_cgraph * graph, const llama_ubatch & ubatch);

    void load_clusters(const char * path);
    // 0 reads the whole head.
    void search(int n_clusters);
    // Null for none.
    void load_lora(const char * path);

    const std::vector<int32_t> & choices() const { return choices_; }
    int32_t choice_of(int32_t sequence) const { return by_sequence_.at(sequence); }

private:
    void rebuild();
    ggml_tensor * best_in_clusters(ggml_context * ctx, ggml_tensor * state) const;

    llama_context * ctx_;
    bool every_row_;
    int n_searched_ = 0;
    ggml_tensor * weights_ = nullptr;
    std::vector<int64_t> token_of_row_; // empty unless the drafter has a vocabulary of its own
    std::optional<lh::Clusters> clusters_;
    llama_adapter_lora * lora_ = nullptr; // the model frees the last one
    std::vector<int32_t> choices_;        // of the last batch
    std::map<int32_t, int32_t> by_sequence_;
};
