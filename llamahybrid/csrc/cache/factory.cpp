#include "factory.hpp"

#include "disk_experts.hpp"
#include "environment.hpp"
#include "hybrid_cache.hpp"
#include "llama-cparams.h"
#include "llama-model.h"
#include "llamahybrid.h"

#include <algorithm>
#include <sstream>

namespace lh {

namespace {

// llama_context_params may not change its layout, so the options travel beside it.
thread_local std::optional<HybridOptions> chosen_options;
thread_local std::string chosen_profile;

PromptRates parse_rates(const char * text) {
    std::istringstream numbers(text ? text : "");
    numbers.imbue(std::locale::classic());
    PromptRates rates;
    numbers >> rates.link_gbps >> rates.read_gbps >> rates.batch_gbps >> rates.tflops;
    return numbers && std::min({ rates.link_gbps, rates.read_gbps, rates.batch_gbps, rates.tflops }) > 0 ? rates : PromptRates();
}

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
    return std::make_unique<HybridCache>(model, cparams, std::move(gpus), *chosen_options, chosen_profile);
}

llama_moe_cache_ptr make_cpu_experts(const llama_model & model, const llama_cparams & cparams) {
    return experts_on_disk(model) ? std::make_unique<DiskExperts>(model, cparams, chosen_profile) : std::make_unique<CpuExperts>();
}

uint32_t outputs_to_reserve(const llama_moe_cache * cache, const llama_cparams & cparams, uint32_t n_tokens) {
    const bool few = dynamic_cast<const HybridCache *>(cache) && !cparams.embeddings;
    return std::min({ n_tokens, cparams.n_outputs_max, few ? uint32_t(LH_RESERVED_OUTPUTS) : n_tokens });
}

} // namespace lh

void lh_use_options(bool hybrid, float upload_mib, const char * profile) {
    lh::chosen_options.reset();
    lh::chosen_profile = profile ? profile : "";
    if (hybrid) {
        lh::chosen_options = lh::HybridOptions{ double(upload_mib) * (1 << 20), lh::parse_rates(lh::environment_variable("LLAMAHYBRID_RATES").c_str()) };
    }
}

void lh_use_rates(const char * rates) {
    if (lh::chosen_options) {
        lh::chosen_options->rates = lh::parse_rates(rates);
    }
}
