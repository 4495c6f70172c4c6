#pragma once

#include "common.h"
#include "json.h"

namespace lh {

// llama.cpp pools only over the tokens of one batch. A decoder can read a longer text in several, which are pooled here.
class TextEmbedding {
  public:
    // After each batch.
    void add(llama_context * ctx, const common_batch & batch, llama_seq_id sequence);

    // Leaves `embedding`, which is the last batch's, as it is unless there were others.
    void complete(std::vector<std::vector<float>> & embedding, llama_context * ctx, int norm) const;

  private:
    std::vector<std::vector<float>> rows_; // one for each batch or, without pooling, for each token
    std::vector<int> batch_sizes_;
};

// Obeys a request's "dimensions" as OpenAI does: a vector is cut, and normalised again.
void shorten_embeddings(common_json & results, const common_json & request, int norm);

} // namespace lh
