// What ggml's scheduler lets a layer-by-layer pass do: place a split graph's tensors itself, and run a few splits at a time.
#pragma once

#include "ggml-backend.h"

extern "C" {

// As the scheduler would give it to the allocator. Before a split's nodes come two for each input that it copies.
struct lh_split_graph {
    ggml_cgraph * graph;
    const int * node_backends;
    const int * leaf_backends;
};

// For the same backends, and with no more memory than a graph of this size can need.
GGML_API ggml_backend_sched_t lh_sched_like(ggml_backend_sched_t sched, size_t graph_size);

// These three follow ggml_backend_sched_split_graph.
GGML_API lh_split_graph lh_sched_graph(ggml_backend_sched_t sched);
GGML_API const ggml_cgraph * lh_sched_split(ggml_backend_sched_t sched, int index, int * n_inputs);
GGML_API ggml_status lh_sched_compute(ggml_backend_sched_t sched, int first_split, int end_split);

// The CPU's compute buffer, or null.
GGML_API ggml_backend_buffer_t lh_sched_cpu_buffer(ggml_backend_sched_t sched);

}
