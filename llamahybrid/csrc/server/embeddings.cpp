#include "server/embeddings.hpp"

#include "chat/fields.hpp"

#include <numeric>

namespace lh {
namespace {

std::vector<float> normalised(const std::vector<float> & vector, int norm) {
    std::vector<float> result(vector.size());
    common_embd_normalize(vector.data(), result.data(), int(vector.size()), norm);
    return result;
}

void shorten(Json & vector, const Json & dimensions, int norm) {
    if (!dimensions.is_number_integer() || dimensions.get<double>() < 1 || dimensions.get<double>() > double(vector.size())) {
        refuse("dimensions", "must be a whole number from 1 to " + std::to_string(vector.size()) + " for this model");
    }
    std::vector<float> values = vector.get<std::vector<float>>();
    values.resize(size_t(dimensions.get<int>()));
    vector = normalised(values, norm);
}

} // namespace

void TextEmbedding::add(llama_context * ctx, const common_batch & batch, llama_seq_id sequence) {
    const auto keep = [&](const float * row) {
        if (!row) {
            throw std::runtime_error("this model gives no embeddings");
        }
        rows_.emplace_back(row, row + llama_model_n_embd_out(llama_get_model(ctx)));
    };
    const auto pooling = llama_pooling_type(ctx);
    int n_tokens = 0;
    for (int at = 0; pooling != LLAMA_POOLING_TYPE_RANK && at < batch.size(); ++at) {
        if (batch.tokens[size_t(at)].seq_id == sequence) {
            ++n_tokens;
            if (pooling == LLAMA_POOLING_TYPE_NONE) {
                keep(llama_get_embeddings_ith(ctx, at));
            }
        }
    }
    if (n_tokens) {
        batch_sizes_.push_back(n_tokens);
        if (pooling != LLAMA_POOLING_TYPE_NONE) {
            keep(llama_get_embeddings_seq(ctx, sequence));
        }
    }
}

void TextEmbedding::complete(std::vector<std::vector<float>> & embedding, llama_context * ctx, int norm) const {
    if (batch_sizes_.size() < 2) {
        return;
    }
    if (llama_pooling_type(ctx) == LLAMA_POOLING_TYPE_NONE) {
        embedding = rows_;
    } else if (llama_pooling_type(ctx) == LLAMA_POOLING_TYPE_CLS) {
        embedding.assign(1, normalised(rows_.front(), norm));
    } else if (llama_pooling_type(ctx) == LLAMA_POOLING_TYPE_MEAN) {
        const float n_tokens = float(std::accumulate(batch_sizes_.begin(), batch_sizes_.end(), 0));
        std::vector<float> mean(rows_.front().size());
        for (size_t row = 0; row < rows_.size(); ++row) {
            for (size_t column = 0; column < mean.size(); ++column) {
                mean[column] += rows_[row][column] * float(batch_sizes_[row]) / n_tokens;
            }
        }
        embedding.assign(1, normalised(mean, norm));
    }
}

void shorten_embeddings(Json & results, const Json & request, int norm) {
    const Json & dimensions = field(request, "dimensions");
    for (size_t index = 0; !dimensions.is_null() && index < results.size(); ++index) {
        Json & embedding = results.at(index).at("embedding");
        if (!embedding.front().is_array()) {
            shorten(embedding, dimensions, norm);
            continue;
        }
        for (Json & row : embedding) {
            shorten(row, dimensions, norm);
        }
    }
}

} // namespace lh
