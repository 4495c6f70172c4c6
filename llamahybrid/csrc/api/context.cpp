#include "base/failure.hpp"
#include "base/log.hpp"
#include "cache/hybrid_cache.hpp"
#include "cpu/cpu_backend.hpp"
#include "disk/watched_files.hpp"
#include "llama-context.h"
#include "llamahybrid.h"
#include "memory/free_vram.hpp"
#include "prefill/passes.hpp"

#include <algorithm>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace {

struct ThreadPools {
    ggml_threadpool_t decode, batch;
};

ggml_threadpool_t new_pool(int n_threads) {
    ggml_threadpool_params params = ggml_threadpool_params_default(n_threads);
    return LH_CPU_FUNCTION(ggml_threadpool_new)(&params);
}

const lh::RamCache * ram_cache(const llama_context * ctx) {
    const auto * experts = dynamic_cast<const lh::CpuExperts *>(ctx->get_moe_cache());
    return experts ? experts->ram_cache() : nullptr;
}

} // namespace

void lh_keep_in_host_memory(llama_model_params * params, const char * pattern, void ** storage) {
    static_assert(2 * sizeof(llama_model_tensor_buft_override) == 4 * sizeof(void *));
    auto * overrides = reinterpret_cast<llama_model_tensor_buft_override *>(storage);
    overrides[0] = { pattern, ggml_backend_cpu_buffer_type() };
    overrides[1] = { nullptr, nullptr };
    params->tensor_buft_overrides = overrides;
}

bool lh_reserve(llama_context * ctx) {
    return lh::logging_failure([&] { ctx->sched_reserve(); });
}

void lh_warn_if_vram_is_full(llama_context * ctx) {
    constexpr size_t NEARLY_NOTHING = 128; // as a fraction of the card
    ggml_backend_sched_t sched = ctx->get_sched();
    for (int i = 0; sched && i < ggml_backend_sched_get_n_backends(sched); ++i) {
        ggml_backend_dev_t device = ggml_backend_get_device(ggml_backend_sched_get_backend(sched, i));
        size_t free = 0, total = 0;
        lh_device_memory(device, &free, &total);
        if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_GPU && free < total / NEARLY_NOTHING) {
            lh::warn(std::string(ggml_backend_dev_name(device)) + " has only " + std::to_string(free >> 20) +
                     " MiB free after the load, so its driver may be keeping a part in RAM, which is slow. "
                     "Close other programs that use the GPU, or make the cache or the context smaller.");
        }
    }
}

void * lh_attach_thread_pools(llama_context * ctx) {
    const int n_decode = llama_n_threads(ctx), n_batch = llama_n_threads_batch(ctx);
    auto * pools = new ThreadPools{ new_pool(n_decode), n_batch == n_decode ? nullptr : new_pool(n_batch) };
    lh_share_thread_pools(ctx, pools);
    return pools;
}

void lh_share_thread_pools(llama_context * ctx, void * handle) {
    const auto * pools = static_cast<const ThreadPools *>(handle);
    llama_attach_threadpool(ctx, pools->decode, pools->batch);
}

void lh_free_thread_pools(void * handle) {
    const std::unique_ptr<ThreadPools> pools(static_cast<ThreadPools *>(handle));
    LH_CPU_FUNCTION(ggml_threadpool_free)(pools->decode);
    LH_CPU_FUNCTION(ggml_threadpool_free)(pools->batch);
}

void lh_trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

lh_memory lh_get_memory(const llama_context * ctx, void * device) {
    lh_memory sum = {};
    for (const auto & [buft, bytes] : ctx->memory_breakdown()) {
        ggml_backend_dev_t owner = ggml_backend_buft_is_host(buft) ? nullptr : ggml_backend_buft_get_device(buft);
        if (owner && ggml_backend_dev_type(owner) == GGML_BACKEND_DEVICE_TYPE_CPU) {
            owner = nullptr;
        }
        if (owner == device) {
            sum = { sum.weights + bytes.model, sum.context + bytes.context, sum.compute + bytes.compute };
        }
    }
    if (const lh::RamCache * ram = ram_cache(ctx); ram && !device) {
        sum.weights = sum.weights - std::min(sum.weights, ram->size_on_disk()) + ram->size();
    }
    sum.compute += !device && ctx->passes ? ctx->passes->host_bytes() : 0;
    return sum;
}

void lh_watch_passes(llama_context * ctx, const lh_pass_watcher * watcher) {
    if (ctx->passes) {
        ctx->passes->watcher = watcher ? *watcher : lh_pass_watcher{};
    }
}

lh_pass_facts lh_get_pass_facts(const llama_context * ctx) {
    return ctx->passes ? ctx->passes->facts() : lh_pass_facts{ false, int(ctx->n_batch()), 0, 0 };
}

bool lh_uses_flash_attention(const llama_context * ctx) {
    return ctx->get_cparams().flash_attn;
}

const char * lh_why_cache_is_idle(llama_context * ctx) {
    thread_local std::string reason;
    const auto * cache = dynamic_cast<const lh::HybridCache *>(ctx->get_moe_cache());
    reason = cache ? cache->why_idle() : "";
    return reason.c_str();
}

double lh_last_miss_rate(llama_context * ctx) {
    const auto * cache = dynamic_cast<const lh::HybridCache *>(ctx->get_moe_cache());
    const lh::LayerCounts last = cache ? cache->last_counts() : lh::LayerCounts{};
    return last.misses > 0 ? double(last.misses) / double(last.hits + last.misses) : 0;
}

lh_cache_totals lh_get_cache_totals(llama_context * ctx) {
    if (!ctx->get_moe_cache()) {
        return {};
    }
    const auto totals = ctx->get_moe_cache()->get_totals();
    const lh::RamCache * ram = ram_cache(ctx);
    return { totals.hits, totals.misses, totals.uploaded_bytes, totals.slots, totals.device_bytes,
             ram ? ram->n_misses() : 0, ram ? ram->bytes_read() : 0, ram ? ram->size() : 0 };
}

bool lh_reads_from_disk(llama_context * ctx) {
    return ram_cache(ctx) && ram_cache(ctx)->in_graph;
}

const char * lh_disk_failure(llama_context * ctx) {
    thread_local std::string text;
    const std::string failure = ram_cache(ctx) ? ram_cache(ctx)->failure() : lh::file_change(ctx->get_model());
    text = failure.empty() ? "" : failure + "; load the model again";
    return text.c_str();
}

bool lh_get_layer_totals(llama_context * ctx, int layer, lh_layer_totals * out) {
    const auto * cache = dynamic_cast<const lh::HybridCache *>(ctx->get_moe_cache());
    if (!cache || layer < 0 || layer >= cache->n_layers()) {
        return false;
    }
    *out = { cache->counts(layer).hits, cache->counts(layer).misses, uint64_t(cache->n_resident(layer)) };
    return true;
}

void lh_save_profiles(void) {
    lh::ProfileKeeper::save_all();
}
