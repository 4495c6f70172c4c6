#include "draft/head.hpp"

#include "cpu/picked_rows.hpp"
#include "graph/early_inputs.hpp"
#include "llama-batch.h"
#include "llama-context.h"
#include "llama-graph.h"
#include "llama-model.h"
#include "llamahybrid.h"

#include <cstring>
#include <stdexcept>

namespace {

constexpr const char * CHOICES = "draft_choices";
constexpr int MOST_SEARCHES = 8; // for more states, one pass over the whole head reads less

// What follows the product (scales, a soft cap, a scatter to the whole vocabulary) keeps its order.
ggml_tensor * product_behind(ggml_tensor * logits) {
    while (logits && logits->op != GGML_OP_MUL_MAT) {
        logits = logits->src[0];
    }
    return logits;
}

ggml_tensor * retyped(ggml_context * ctx, ggml_tensor * matrix, ggml_type type, int64_t width) {
    ggml_tensor * view = ggml_view_tensor(ctx, matrix);
    view->op = GGML_OP_VIEW;
    view->src[0] = matrix;
    view->type = type;
    view->ne[0] = width;
    view->nb[0] = ggml_type_size(type);
    return view;
}

// Copies the rows as 32-bit words: get_rows would expand quantised ones to five times their size.
ggml_tensor * gather(ggml_context * ctx, ggml_tensor * matrix, ggml_tensor * ids) {
    if (matrix->nb[1] % sizeof(int32_t) != 0) {
        return ggml_get_rows(ctx, matrix, ids);
    }
    ggml_tensor * words = retyped(ctx, matrix, GGML_TYPE_I32, int64_t(matrix->nb[1] / sizeof(int32_t)));
    return retyped(ctx, ggml_get_rows(ctx, words, ids), matrix->type, matrix->ne[0]);
}

} // namespace

lh_head::lh_head(llama_context * ctx, bool every_row) : ctx_(ctx), every_row_(every_row) {
    const_cast<llama_cparams &>(ctx->get_cparams()).draft_head = this;
    rebuild();
    if (!weights_) {
        throw std::runtime_error("the drafter has no output head");
    }
    if (const ggml_tensor * mapping = ctx->get_model().d2t) {
        token_of_row_.resize(ggml_nelements(mapping));
        ggml_backend_tensor_get(mapping, token_of_row_.data(), 0, ggml_nbytes(mapping));
    }
}

void lh_head::rebuild() {
    llama_set_embeddings_layer_inp(ctx_, 0, false); // changes nothing, but marks the graphs as stale
    ctx_->sched_reserve();
}

void lh_head::replace_logits(llm_graph_context & graph) {
    ggml_tensor * product = product_behind(graph.res->t_logits);
    graph.res->t_logits = nullptr;
    if (!product) {
        return;
    }
    weights_ = product->src[0];
    ggml_tensor * states = product->src[1];
    ggml_build_forward_expand(graph.gf, states);
    if (graph.n_outputs == 0) {
        return;
    }
    const auto add = [&](ggml_tensor * choices) {
        ggml_set_output(ggml_set_name(choices, CHOICES));
        ggml_build_forward_expand(graph.gf, choices);
    };
    const int64_t n_states = states->ne[1], first = every_row_ ? 0 : n_states - 1;
    const auto rows = [&](int64_t from, int64_t to) { return ggml_view_2d(graph.ctx0, states, states->ne[0], to - from, states->nb[1], from * states->nb[1]); };
    if (n_searched_ == 0 || n_states - first > MOST_SEARCHES) {
        add(ggml_argmax(graph.ctx0, ggml_mul_mat(graph.ctx0, weights_, rows(first, n_states))));
    } else {
        for (int64_t row = first; row < n_states; ++row) {
            add(best_in_clusters(graph.ctx0, rows(row, row + 1)));
        }
    }
    if (graph.n_tokens < LH_OFFLOAD_BATCH) { // collect() waits for it all
        lh::send_inputs_without_waiting(graph.gf, ggml_graph_n_nodes(graph.gf));
    }
}

void lh_head::collect(ggml_cgraph * graph, const llama_ubatch & ubatch) {
    choices_.clear();
    choices_.reserve(ubatch.n_tokens); // the copies below must not move
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        if (ggml_tensor * node = ggml_graph_node(graph, i); std::strcmp(node->name, CHOICES) == 0) {
            const size_t at = choices_.size();
            choices_.resize(at + ggml_nelements(node));
            ggml_backend_tensor_get_async(ggml_backend_sched_get_tensor_backend(ctx_->get_sched(), node), node, &choices_[at], 0, ggml_nbytes(node));
        }
    }
    if (!choices_.empty()) {
        ggml_backend_sched_synchronize(ctx_->get_sched());
    }
    for (int32_t & choice : choices_) {
        choice = size_t(choice) < token_of_row_.size() ? int32_t(token_of_row_[choice]) : choice;
    }
    for (size_t token = 0, at = 0; token < ubatch.n_tokens && at < choices_.size() && every_row_; ++token) {
        if (ubatch.output[token]) {
            by_sequence_[ubatch.seq_id[token][0]] = choices_[at++];
        }
    }
}

ggml_tensor * lh_head::best_in_clusters(ggml_context * ctx, ggml_tensor * state) const {
    // The biases are fitted to the model's states, and a drafter's may have any size.
    ggml_tensor * scores = ggml_add(ctx, ggml_mul_mat(ctx, clusters_->centroids, ggml_rms_norm(ctx, state, 1e-12f)), clusters_->biases);
    ggml_tensor * members = ggml_get_rows(ctx, clusters_->members, ggml_top_k(ctx, scores, n_searched_));
    const int64_t count = ggml_nelements(members);
    ggml_tensor * ids = ggml_reshape_1d(ctx, members, count);
    ggml_tensor * logits = ggml_backend_buffer_is_host(weights_->buffer) ? lh::mul_picked_rows(ctx, weights_, ids, state)
                                                                         : ggml_mul_mat(ctx, gather(ctx, weights_, ids), state);
    return ggml_get_rows(ctx, ggml_reshape_2d(ctx, members, 1, count), ggml_argmax(ctx, logits));
}

void lh_head::load_clusters(const char * path) {
    search(0);
    clusters_.emplace(path, weights_);
}

void lh_head::search(int n_clusters) {
    if (!clusters_ || n_clusters >= clusters_->members->ne[1]) {
        n_clusters = 0;
    }
    if (n_clusters != n_searched_) {
        n_searched_ = n_clusters;
        rebuild();
    }
}

void lh_head::load_lora(const char * path) {
    llama_adapter_lora * lora = path ? llama_adapter_lora_init(const_cast<llama_model *>(&ctx_->get_model()), path) : nullptr;
    if (path && !lora) {
        throw std::runtime_error("the LoRA does not fit the drafter");
    }
    float scale = 1;
    llama_set_adapters_lora(ctx_, &lora, lora ? 1 : 0, &scale);
    if (lora_) {
        llama_adapter_lora_free(lora_);
    }
    lora_ = lora;
}
