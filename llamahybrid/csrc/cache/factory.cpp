#include "factory.hpp"

#include "hybrid_cache.hpp"
#include "llama-cparams.h"
#include "llama-model.h"
#include "llamahybrid.h"

namespace lh {

namespace {

// llama_context_params may not change its layout, so the options travel beside it.
thread_local std::optional<HybridOptions> chosen_options;

} // namespace

llama_moe_cache_ptr make_moe_cache(const llama_model & model, const llama_cparams & cparams,
                                   const std::vector<ggml_backend_t> & backends,
                                   const std::vector<ggml_backend_buffer_type_t> & bufts) {
    if (!chosen_options) {
        return std::make_unique<llama_moe_cache>(model, model.no_alloc(), backends, bufts, cparams.moe_cache_size, cparams.moe_cache_cpu_share);
    }
    std::vector<Gpu> gpus;
    for (size_t i = 0; i < backends.size(); ++i) {
        const auto type = ggml_backend_dev_type(ggml_backend_get_device(backends[i]));
        if (type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU) {
            gpus.push_back({ backends[i], bufts[i] });
        }
    }
    return std::make_unique<HybridCache>(model, cparams, std::move(gpus), *chosen_options);
}

} // namespace lh

void lh_use_options(bool hybrid, float upload_mib, const char * profile) {
    lh::chosen_options.reset();
    if (hybrid) {
        lh::chosen_options = lh::HybridOptions{ double(upload_mib) * (1 << 20), profile ? profile : "" };
    }
}
