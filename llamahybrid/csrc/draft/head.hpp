#pragma once

#include "ggml-cpp.h"

#include <cstdint>

struct lh_clusters;
struct llama_context;
struct llm_graph_context;

// Takes the place of a drafter's output head. It picks the best token inside the graph, so no
// logits cross the link; with clusters, it reads only the likely rows of the head.
struct lh_head {
    lh_head(llama_context * ctx, bool every_row);

    // Called by llama_model::build_graph, before the model's own logits join the graph.
    void replace_logits(llm_graph_context & graph);

    void load_clusters(const lh_clusters & clusters);
    // 0 reads the whole head.
    void search(int n_clusters);
    int read_choices(int32_t * rows_of_head);

private:
    void rebuild();
    ggml_tensor * best_in_clusters(ggml_context * ctx, ggml_tensor * state) const;

    llama_context * ctx_;
    bool every_row_;
    int n_searched_ = 0;
    ggml_tensor * weights_ = nullptr;
    ggml_tensor * choices_ = nullptr; // in the graph that was built last

    ggml_context_ptr storage_;
    ggml_backend_buffer_ptr buffer_;
    ggml_tensor * centroids_ = nullptr;
    ggml_tensor * biases_ = nullptr;
    ggml_tensor * members_ = nullptr;
};
