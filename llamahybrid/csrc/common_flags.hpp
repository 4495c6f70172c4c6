// Carries the hybrid cache's command-line flags from llama.cpp's programs to the engine.
#pragma once

#include "common.h"
#include "disk/experts_on_disk.hpp"

#include <algorithm>
#include <stdexcept>

// Declared here, so that llama.cpp's sources need no rebuild when the rest of llamahybrid.h changes.
extern "C" LLAMA_API void lh_use_options(bool hybrid, float upload_mib, const char * profile);

namespace lh {

inline void check_cache_flags(const common_params & params) {
    const bool on_disk = std::any_of(params.kv_overrides.begin(), params.kv_overrides.end(), [](const auto & each) { return std::string(each.key) == RAM_BYTES_KEY; });
    const char * problem = nullptr;
    if (params.moe_cache_hybrid && params.moe_cache_size == 0) {
        problem = "--moe-cache-hybrid needs a cache size: add --moe-cache-mib N";
    } else if (params.moe_cache_hybrid && params.moe_cache_cpu_share > 0) {
        problem = "--moe-cache-hybrid and --moe-cache-cpu-share are different modes: give one of them";
    } else if (!params.moe_cache_hybrid && !on_disk && !params.moe_cache_profile.empty()) {
        problem = "--moe-cache-profile needs --moe-cache-hybrid";
    } else if (!(params.moe_cache_upload_mib >= 0)) {
        problem = "--moe-cache-upload-mib must be 0 or more";
    }
    if (problem) {
        throw std::invalid_argument(std::string("error: ") + problem);
    }
}

inline void use_cache_flags(const common_params & params) {
    lh_use_options(params.moe_cache_hybrid, params.moe_cache_upload_mib, params.moe_cache_profile.c_str());
}

} // namespace lh
