// The emulator's view of the real CPU.
#pragma once

#include "emulator/host_costs.hpp"
#include "ggml-backend.h"

namespace lh::emulator {

struct CpuWatcher {
    virtual void begin_batch() = 0;
    // The real CPU has run this split.
    virtual void ran_on_cpu(ggml_cgraph * graph, const CpuWork & nodes) = 0;

protected:
    ~CpuWatcher() = default;
};

// As many as llama.cpp last asked for on this thread, so that the emulator keeps within `-t`.
int n_host_threads();

// From now on, the splits of new CPU backends are reported to it.
void watch_cpu_backends(CpuWatcher & new_watcher);

// For the device's own arithmetic, which takes no host time.
ggml_backend_t unwatched_cpu_backend();
void set_threads(ggml_backend_t unwatched, int n_threads);

} // namespace lh::emulator
