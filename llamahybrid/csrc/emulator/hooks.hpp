// What the emulated device offers through ggml_backend_reg_get_proc_address. Real devices have none of it.
#pragma once

#include "ggml-backend.h"

namespace lh {

constexpr const char * REGISTRY_NAME = "Emulated";

// The virtual time, in seconds.
using ClockHook = double (*)(ggml_backend_dev_t device);
constexpr const char * CLOCK_HOOK = "llamahybrid_clock";

// What ran since the last call, as JSON.
using TimelineHook = const char * (*)(ggml_backend_dev_t device);
constexpr const char * TIMELINE_HOOK = "llamahybrid_timeline";

// The engine's own work on the host, which no graph shows. Any thread may report it.
struct HostMeter {
    // Our kernels have multiplied so many bytes of weights with so many tokens.
    virtual void multiplied(ggml_type type, size_t bytes, int n_tokens) = 0;
    virtual void read(size_t bytes) = 0;
    virtual void staged(size_t bytes) = 0; // into pinned memory
    virtual void updated_scores(size_t count) = 0;

protected:
    ~HostMeter() = default;
};

using MeterHook = HostMeter * (*)(ggml_backend_dev_t device);
constexpr const char * METER_HOOK = "llamahybrid_meter";

template <typename Hook> auto call_emulator(ggml_backend_reg_t reg, const char * name) {
    return reinterpret_cast<Hook>(ggml_backend_reg_get_proc_address(reg, name))(ggml_backend_reg_dev_get(reg, 0));
}

// Null without the emulated device.
inline HostMeter * host_meter() {
    ggml_backend_reg_t emulated = ggml_backend_reg_by_name(REGISTRY_NAME);
    return emulated ? call_emulator<MeterHook>(emulated, METER_HOOK) : nullptr;
}

} // namespace lh
