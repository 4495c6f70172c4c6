// Adds up the time that a context spends in the CPU's splits.
#include "ggml-backend-impl.h"
#include "llama-context.h"
#include "llamahybrid.h"

#include <atomic>

namespace {

std::atomic<decltype(ggml_backend_i::graph_compute)> unmetered;
thread_local double cpu_seconds;

ggml_status metered(ggml_backend_t backend, ggml_cgraph * graph) {
    const double start = lh_now();
    const ggml_status status = unmetered.load()(backend, graph);
    cpu_seconds += lh_now() - start;
    return status;
}

} // namespace

double lh_cpu_seconds(llama_context * ctx) {
    ggml_backend_sched_t sched = ctx->get_sched();
    ggml_backend_t cpu = ggml_backend_sched_get_backend(sched, ggml_backend_sched_get_n_backends(sched) - 1);
    if (cpu->iface.graph_compute != metered) {
        unmetered = cpu->iface.graph_compute;
        cpu->iface.graph_compute = metered;
    }
    return cpu_seconds;
}
