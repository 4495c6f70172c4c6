#include "prompt_cache/origin.hpp"

#include "llama-adapter.h"
#include "llama-context.h"
#include "llama-model.h"

#include <cstring>

namespace lh {

namespace {

constexpr size_t SAMPLE_BYTES = 256; // training changes every value of an adapter

uint64_t hash_of(const std::string & name, const ggml_tensor * tensor, float scale) {
    Bytes sample(std::min(SAMPLE_BYTES, ggml_nbytes(tensor)));
    ggml_backend_tensor_get(tensor, sample.data(), 0, sample.size());
    const Key named = key_after(key_after({}, name.data(), name.size()), &scale, sizeof scale);
    uint64_t hash;
    std::memcpy(&hash, key_after(named, sample.data(), sample.size()).data(), sizeof hash);
    return hash;
}

} // namespace

Key origin_of(const llama_context * ctx, const ContextMemory & memory, const std::string & weights) {
    const llama_cparams & params = ctx->get_cparams();
    const bool uses_long_rope = params.n_ctx_seq > ctx->get_model().hparams.n_ctx_orig_yarn && ctx->get_model().layers[0].rope_long;
    const float rope[] = { params.rope_freq_base, params.rope_freq_scale, float(params.n_ctx_orig_yarn), params.yarn_ext_factor,
                           params.yarn_attn_factor, params.yarn_beta_fast, params.yarn_beta_slow, float(params.causal_attn), float(uses_long_rope) };
    const std::vector<int64_t> layout = memory.layout();
    const Key model = key_after(key_after({}, weights.data(), weights.size()), rope, sizeof rope);
    return key_after(model, layout.data(), layout.size() * sizeof(int64_t));
}

// A sum, as the adapters and their tensors come in no fixed order.
uint64_t hash_adapters(const llama_context * ctx, const std::vector<std::pair<llama_adapter_lora *, float>> & loras) {
    uint64_t sum = 0;
    for (const auto & [lora, scale] : loras) {
        for (const auto & [name, weight] : lora->ab_map) {
            sum += scale == 0 ? 0 : hash_of(name, weight.b, weight.get_scale(lora->alpha, scale));
        }
    }
    for (int layer = 0; layer < int(ctx->get_model().hparams.n_layer()); ++layer) {
        if (const ggml_tensor * direction = ctx->get_cvec().tensor_for(layer)) {
            sum += hash_of(std::to_string(layer), direction, 1);
        }
    }
    return sum;
}

} // namespace lh
