#include "cache/factory.hpp"

#include "cache/disk_experts.hpp"
#include "cache/hybrid_cache.hpp"
#include "llama-cparams.h"
#include "llama-model.h"
#include "options/options.hpp"

#include <algorithm>

namespace lh {

llama_moe_cache_ptr make_moe_cache(const llama_model & model, const llama_cparams & cparams, llama_memory_i * memory,
                                   const std::vector<ggml_backend_t> & backends,
                                   const std::vector<ggml_backend_buffer_type_t> & bufts) {
    const lh_options options = options_of(model);
    if (!options.moe_cache_hybrid) {
        return std::make_unique<llama_moe_cache>(model, model.no_alloc(), backends, bufts, cparams.moe_cache_size, cparams.moe_cache_cpu_share);
    }
    std::vector<Gpu> gpus;
    for (size_t i = 0; i < backends.size(); ++i) {
        const auto type = ggml_backend_dev_type(ggml_backend_get_device(backends[i]));
        if (type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU) {
            gpus.push_back({ backends[i], bufts[i] });
        }
    }
    return std::make_unique<HybridCache>(model, cparams, memory, std::move(gpus), options);
}

llama_moe_cache_ptr make_cpu_experts(const llama_model & model, const llama_cparams & cparams) {
    return experts_on_disk(model) ? std::make_unique<DiskExperts>(model, cparams, options_of(model).moe_cache_profile) : std::make_unique<CpuExperts>();
}

uint32_t outputs_to_reserve(const llama_moe_cache * cache, const llama_cparams & cparams, uint32_t n_tokens) {
    const bool few = dynamic_cast<const HybridCache *>(cache) && !cparams.embeddings;
    return std::min({ n_tokens, cparams.n_outputs_max, few ? uint32_t(LH_RESERVED_OUTPUTS) : n_tokens });
}

} // namespace lh
