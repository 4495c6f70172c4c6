#include "base/failure.hpp"
#include "draft/head.hpp"
#include "draft/lengths.hpp"
#include "llama-context.h"
#include "llama-ext.h"
#include "llama-graph.h"
#include "llamahybrid.h"

#include <algorithm>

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

bool lh_load_clusters(lh_head * head, const char * path) {
    return lh::logging_failure([&] { head->load_clusters(path); });
}

bool lh_search_clusters(lh_head * head, int count) {
    return lh::logging_failure([&] { head->search(count); });
}

bool lh_load_drafter_lora(lh_head * head, const char * path) {
    return lh::logging_failure([&] { head->load_lora(path); });
}

int lh_read_choices(lh_head * head, int32_t * tokens) {
    return int(std::copy(head->choices().begin(), head->choices().end(), tokens) - tokens);
}

int32_t lh_choice_of(llama_context * ctx, int32_t sequence) {
    const lh_head * head = ctx->get_cparams().draft_head;
    return head ? head->choice_of(sequence) : -1;
}

lh_lengths * lh_new_lengths(int longest, int first) {
    return new lh_lengths(longest, first);
}

void lh_free_lengths(lh_lengths * lengths) {
    delete lengths;
}

int lh_choose_length(const lh_lengths * lengths, int n_left, int min_output) {
    return lengths->choose(n_left, min_output);
}

void lh_record_step(lh_lengths * lengths, int asked, const int * accepted, int n_drafts, double seconds, double miss_rate) {
    lengths->record(asked, accepted, n_drafts, seconds, miss_rate);
}
