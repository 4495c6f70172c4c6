// What the emulated device offers through ggml_backend_reg_get_proc_address. Real devices have none of it.
#pragma once

#include "ggml-backend.h"

namespace lh {

constexpr const char * REGISTRY_NAME = "Emulated";

// Says when work passes between host threads. The virtual clock cannot see a mutex, and the
// hostile orders need to know how late a helper thread may run.
enum class Handoff { POSTED, BEGUN, ENDED, AWAITED, JOINED };
using HandoffHook = void (*)(ggml_backend_dev_t device, const void * channel, Handoff phase);
constexpr const char * HANDOFF_HOOK = "llamahybrid_handoff";

// The calling thread's virtual time, in seconds.
using ClockHook = double (*)(ggml_backend_dev_t device);
constexpr const char * CLOCK_HOOK = "llamahybrid_clock";

// What ran since the last call, as JSON.
using TimelineHook = const char * (*)(ggml_backend_dev_t device);
constexpr const char * TIMELINE_HOOK = "llamahybrid_timeline";

} // namespace lh
