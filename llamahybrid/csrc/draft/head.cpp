#include "head.hpp"

#include "cpu/picked_rows.hpp"
#include "llama-context.h"
#include "llama-graph.h"
#include "llamahybrid.h"

#include <stdexcept>

namespace {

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

ggml_backend_buffer_type_t plain_memory_beside(const ggml_tensor * weights) {
    if (ggml_backend_buffer_is_host(weights->buffer)) {
        return ggml_backend_cpu_buffer_type();
    }
    ggml_backend_buffer_type_t buft = ggml_backend_buffer_get_type(weights->buffer);
    ggml_backend_dev_t device = ggml_backend_buft_get_device(buft);
    if (!device || buft != ggml_backend_dev_buffer_type(device)) {
        throw std::runtime_error(std::string("the head's rows cannot be read one by one from ") + ggml_backend_buft_name(buft));
    }
    return buft;
}

} // namespace

lh_head::lh_head(llama_context * ctx, bool every_row) : ctx_(ctx), every_row_(every_row) {
    const_cast<llama_cparams &>(ctx->get_cparams()).draft_head = this;
    rebuild();
    if (!weights_) {
        throw std::runtime_error("the drafter has no output head");
    }
}

void lh_head::rebuild() {
    llama_set_embeddings_layer_inp(ctx_, 0, false); // changes nothing, but marks the graphs as stale
    ctx_->sched_reserve();
}

void lh_head::replace_logits(llm_graph_context & graph) {
    ggml_tensor * product = product_behind(graph.res->t_logits);
    graph.res->t_logits = choices_ = nullptr;
    if (!product) {
        return;
    }
    weights_ = product->src[0];
    ggml_tensor * states = product->src[1];
    ggml_build_forward_expand(graph.gf, states);
    if (graph.n_outputs == 0) {
        return;
    }
    if (!every_row_) {
        states = ggml_view_1d(graph.ctx0, states, states->ne[0], (states->ne[1] - 1) * states->nb[1]);
    }
    choices_ = n_searched_ > 0 ? best_in_clusters(graph.ctx0, states) : ggml_argmax(graph.ctx0, ggml_mul_mat(graph.ctx0, weights_, states));
    ggml_set_output(ggml_set_name(choices_, "draft_choices"));
    ggml_build_forward_expand(graph.gf, choices_);
}

ggml_tensor * lh_head::best_in_clusters(ggml_context * ctx, ggml_tensor * state) const {
    // The biases are fitted to the model's states, and a drafter's may have any size.
    ggml_tensor * scores = ggml_add(ctx, ggml_mul_mat(ctx, centroids_, ggml_rms_norm(ctx, state, 1e-12f)), biases_);
    ggml_tensor * members = ggml_get_rows(ctx, members_, ggml_top_k(ctx, scores, n_searched_));
    const int64_t count = ggml_nelements(members);
    ggml_tensor * ids = ggml_reshape_1d(ctx, members, count);
    ggml_tensor * logits = ggml_backend_buffer_is_host(weights_->buffer) ? lh::mul_picked_rows(ctx, weights_, ids, state)
                                                                         : ggml_mul_mat(ctx, gather(ctx, weights_, ids), state);
    return ggml_get_rows(ctx, ggml_reshape_2d(ctx, members, 1, count), ggml_argmax(ctx, logits));
}

void lh_head::load_clusters(const lh_clusters & clusters) {
    if (every_row_ || clusters.width != weights_->ne[0] || clusters.n_rows != weights_->ne[1]) {
        throw std::runtime_error("the clusters do not fit the drafter's head");
    }
    storage_.reset(ggml_init({ 3 * ggml_tensor_overhead(), nullptr, /* no_alloc */ true }));
    centroids_ = ggml_new_tensor_2d(storage_.get(), ggml_type(clusters.type), clusters.width, clusters.count);
    biases_ = ggml_new_tensor_1d(storage_.get(), GGML_TYPE_F32, clusters.count);
    members_ = ggml_new_tensor_2d(storage_.get(), GGML_TYPE_I32, clusters.size, clusters.count);
    buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(storage_.get(), plain_memory_beside(weights_)));
    if (!buffer_) {
        throw std::runtime_error("there is no room for the clusters");
    }
    ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_set(centroids_, clusters.centroids, 0, ggml_nbytes(centroids_));
    ggml_backend_tensor_set(biases_, clusters.biases, 0, ggml_nbytes(biases_));
    ggml_backend_tensor_set(members_, clusters.members, 0, ggml_nbytes(members_));
}

void lh_head::search(int n_clusters) {
    if (!buffer_ || n_clusters >= members_->ne[1]) {
        n_clusters = 0;
    }
    if (n_clusters != n_searched_) {
        n_searched_ = n_clusters;
        rebuild();
    }
}

int lh_head::read_choices(int32_t * rows_of_head) {
    if (!choices_) {
        return 0;
    }
    ggml_backend_t backend = ggml_backend_sched_get_tensor_backend(ctx_->get_sched(), choices_);
    ggml_backend_tensor_get_async(backend, choices_, rows_of_head, 0, ggml_nbytes(choices_));
    ctx_->synchronize();
    return int(ggml_nelements(choices_));
}
