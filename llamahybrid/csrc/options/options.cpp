#include "options/options.hpp"

#include "base/per_model.hpp"
#include "llama-model-loader.h"

#include <cmath>

namespace lh {

namespace {

PerModel<const Options> known;

// Settings are in braces.
const char * conflict(const lh_options & options, double cache_mib, double cpu_share) {
    const bool hybrid = options.moe_cache_hybrid, on_disk = options.moe_ram_mib > 0, has_profile = *options.moe_cache_profile != 0;
    const bool tunes_hybrid = has_profile || options.moe_cache_upload_mib != lh_default_options().moe_cache_upload_mib;
    if (options.prompt_cache_disk_mib > 0 && options.prompt_cache_mib == 0) {
        return "{prompt_cache_disk_mib} needs the prompt cache, and {prompt_cache_mib} is 0";
    }
    if (hybrid && cpu_share > 0) {
        return "{moe_cache_hybrid} and {moe_cache_cpu_share} are different modes: give one of them";
    }
    if (on_disk && !hybrid && (cache_mib > 0 || cpu_share > 0)) {
        return "{moe_ram_mib} works with the hybrid cache, not with llama.cpp's own";
    }
    if (cache_mib == 0) {
        return hybrid                  ? "{moe_cache_hybrid} needs a cache, and {moe_cache_mib} is 0" :
               cpu_share > 0           ? "{moe_cache_cpu_share} needs a cache, and {moe_cache_mib} is 0" :
               has_profile && !on_disk ? "{moe_cache_profile} needs a cache, and {moe_cache_mib} is 0" : nullptr;
    }
    return tunes_hybrid && !hybrid && !on_disk ? "{moe_cache_profile} and {moe_cache_upload_mib} need the hybrid cache" : nullptr;
}

std::string spelled(const std::string & message, bool as_flags) {
    std::string text;
    for (const char c : message) {
        if (c == '{') {
            text += as_flags ? "--" : "";
        } else if (c != '}') {
            text += as_flags && c == '_' ? '-' : c;
        }
    }
    return text;
}

} // namespace

Options::Options(const lh_options * given) : lh_options(given ? *given : lh_default_options()), profile_(moe_cache_profile) {
    moe_cache_profile = profile_.c_str();
}

lh_options options_of(const llama_model_loader & loader) {
    return loader.options ? *loader.options : lh_default_options();
}

std::shared_ptr<const Options> keep_options(const llama_model & model, const llama_model_loader & loader) {
    return known.add(model, std::make_shared<const Options>(loader.options));
}

lh_options options_of(const llama_model & model) {
    const auto kept = known.find(model);
    return kept ? static_cast<const lh_options &>(*kept) : lh_default_options();
}

size_t bytes_of_mib(double mib) {
    return size_t(std::ceil(mib * (1 << 20)));
}

} // namespace lh

lh_options lh_default_options(void) {
    lh_options options = {};
    options.moe_cache_upload_mib = 16;
    options.moe_cache_profile = "";
    options.moe_pinned_mib = -1;
    options.prompt_cache_mib = 2048;
    options.prefill_rates = { 7, 24, 80, 30 };
    return options;
}

const char * lh_check_options(const lh_options * options, double cache_mib, double cpu_share, bool as_flags) {
    thread_local std::string text;
    const char * found = lh::conflict(*options, cache_mib, cpu_share);
    return found ? (text = lh::spelled(found, as_flags)).c_str() : nullptr;
}
