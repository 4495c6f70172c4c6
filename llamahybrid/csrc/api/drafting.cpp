#include "draft/head.hpp"
#include "failure.hpp"
#include "llama-context.h"
#include "llama-ext.h"
#include "llama-graph.h"
#include "llamahybrid.h"

#include <memory>
#include <stdexcept>

namespace {

void fill(llama_batch_ext * to, const lh_draft_batch & from) {
    for (int i = 0; i < from.n_entries; ++i) {
        const llama_embd row = { from.rows ? from.rows + size_t(i) * from.width : nullptr, 1, size_t(from.width) };
        const llama_pos at = from.position + i, position[] = { at, at, at, 0 };
        const int index = from.tokens ? llama_batch_ext_add_token(to, 0, from.tokens[i]) : llama_batch_ext_add_embd(to, 0, row);
        const auto set_row = from.rows_are_states ? llama_batch_ext_set_embd_state : llama_batch_ext_set_embd_token;
        if (index < 0 || (from.tokens && from.rows && !set_row(to, index, row))) {
            throw std::runtime_error("the drafter refuses its input");
        }
        llama_batch_ext_set_pos(to, index, position);
        llama_batch_ext_set_output_logits(to, index, i >= from.first_output);
    }
}

} // namespace

bool lh_exposes_state(llama_context * ctx, int layer) {
    const llm_graph_result * graph = ctx->get_gf_res_reserve();
    if (layer < 0) {
        return graph->t_h_nextn != nullptr;
    }
    return size_t(layer) < graph->t_layer_inp.size() && graph->t_layer_inp[layer] != nullptr;
}

bool lh_read_embeddings(const llama_model * model, const int32_t * tokens, int n_tokens, float * out) {
    return llama_model_get_tok_embd_rows(model, tokens, n_tokens, out) > 0;
}

bool lh_run_draft_batch(llama_context * ctx, const lh_draft_batch * entries) {
    return lh::logging_failure([&] {
        const std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch(llama_batch_ext_init(ctx), llama_batch_ext_free);
        fill(batch.get(), *entries);
        if (const int status = llama_process(ctx, entries->encode ? LLAMA_PROCESS_TYPE_ENCODE : LLAMA_PROCESS_TYPE_DECODE, batch.get())) {
            throw std::runtime_error("llama_process returned " + std::to_string(status));
        }
    });
}

lh_head * lh_new_head(llama_context * ctx, bool every_row) {
    lh_head * head = nullptr;
    lh::logging_failure([&] { head = new lh_head(ctx, every_row); });
    return head;
}

void lh_free_head(lh_head * head) {
    delete head;
}

bool lh_load_clusters(lh_head * head, const lh_clusters * clusters) {
    return lh::logging_failure([&] { head->load_clusters(*clusters); });
}

bool lh_search_clusters(lh_head * head, int count) {
    return lh::logging_failure([&] { head->search(count); });
}

int lh_read_choices(lh_head * head, int32_t * rows_of_head) {
    return head->read_choices(rows_of_head);
}
