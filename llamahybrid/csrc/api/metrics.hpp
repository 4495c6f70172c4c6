// For llama-server. Apart from llamahybrid.h, so that the server needs no rebuild when that changes.
#pragma once

#include "llama.h"

// The cache's counters in Prometheus's text format; valid until this thread's next call.
extern "C" LLAMA_API const char * lh_cache_metrics(llama_context * ctx);

// Why experts could not be read from disk, or empty; valid until this thread's next call.
extern "C" LLAMA_API const char * lh_disk_failure(llama_context * ctx);

extern "C" LLAMA_API void lh_warn_if_vram_is_full(llama_context * ctx);
