// Sends a graph's inputs to the device without waiting. Each would otherwise drain the device's stream.
#pragma once

#include "ggml-backend.h"
#include "graph/tensor_marks.hpp"
#include "graph/views.hpp"

namespace lh {

// The tokens' embeddings count too, which the CPU looks up before anything else.
inline bool is_host_input(const ggml_tensor * tensor) {
    const bool is_lookup = tensor->op == GGML_OP_GET_ROWS && (tensor->src[1]->flags & GGML_TENSOR_FLAG_INPUT);
    return is_lookup ? tensor->src[0]->buffer && ggml_backend_buffer_is_host(tensor->src[0]->buffer) : tensor->flags & GGML_TENSOR_FLAG_INPUT;
}

// The host must wait for the first `n_awaited` nodes before it starts another batch. An input that only
// they read has then arrived, before that batch overwrites it.
inline void send_inputs_without_waiting(ggml_cgraph * graph, int n_awaited) {
    for (int i = 0; i < ggml_graph_n_nodes(graph) && n_awaited > 0; ++i) {
        for (ggml_tensor * src : ggml_graph_node(graph, i)->src) {
            ggml_tensor * base = src ? base_of(src) : nullptr;
            if (base && is_host_input(base)) {
                ggml_set_output(base); // so that its memory is not reused
                src->flags = i < n_awaited ? src->flags | SENT_WITHOUT_WAITING : src->flags & ~SENT_WITHOUT_WAITING;
            }
        }
    }
}

} // namespace lh
