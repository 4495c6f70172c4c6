// What llama.cpp's mtmd offers only to C++.
#include "llamahybrid.h"
#include "mtmd.h"

size_t lh_encoder_size(const char * path) {
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = false;
    size_t total = 0;
    for (const auto & [device, size] : mtmd_get_memory_usage(path, params).backend_mem_usage) {
        total += size;
    }
    return total;
}
