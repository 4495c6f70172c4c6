// For llama-server. Apart from llamahybrid.h, so that the server needs no rebuild when that changes.
#pragma once

#include "llama.h"

// The cache's counters in Prometheus's text format; valid until this thread's next call.
extern "C" LLAMA_API const char * lh_cache_metrics(llama_context * ctx);
