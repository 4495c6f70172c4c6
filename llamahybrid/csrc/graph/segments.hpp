#pragma once

// A BERT cross-encoder was trained with a second token type for the document, which follows the first separator.

#include "llama-batch.h"
#include "llama-graph.h"
#include "llama-model.h"

#include <map>

namespace lh {

class SegmentInput : public llm_graph_input_i {
  public:
    SegmentInput(ggml_tensor * types, llama_token separator) : types_(types), separator_(separator) {}

    // An encoder gets each sequence whole, and in order.
    void set_input(const llama_ubatch * ubatch) override {
        std::vector<int32_t> types(ubatch->n_tokens);
        std::map<llama_seq_id, bool> is_in_document;
        for (uint32_t at = 0; ubatch->token && at < ubatch->n_tokens; ++at) {
            bool & is_second = is_in_document[ubatch->seq_id[at][0]];
            types[at] = is_second;
            is_second |= ubatch->token[at] == separator_;
        }
        ggml_backend_tensor_set(types_, types.data(), 0, types.size() * sizeof(int32_t));
    }

  private:
    ggml_tensor * types_;
    llama_token separator_;
};

// Each token's type embedding, or else `usual`. RoBERTa and its kin have other tokenizers, and one type throughout.
inline ggml_tensor * segment_embeddings(const llm_graph_context & graph, const llama_model & model, ggml_tensor * usual) {
    if (graph.pooling_type != LLAMA_POOLING_TYPE_RANK || model.vocab.get_type() != LLAMA_VOCAB_TYPE_WPM || model.type_embd->ne[1] < 2) {
        return usual;
    }
    ggml_tensor * types = ggml_new_tensor_1d(graph.ctx0, GGML_TYPE_I32, graph.n_tokens);
    ggml_set_input(types);
    graph.res->add_input(std::make_unique<SegmentInput>(types, model.vocab.token_sep()));
    return ggml_get_rows(graph.ctx0, model.type_embd, types);
}

} // namespace lh
