#include "draft/head.hpp"
#include "failure.hpp"
#include "llama-context.h"
#include "llama-ext.h"
#include "llama-graph.h"
#include "llamahybrid.h"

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
