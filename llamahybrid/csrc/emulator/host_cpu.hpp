// The emulator's view of the real CPU.
#pragma once

#include "ggml-backend.h"

namespace lh::emulator {

class Emulator;

// How fast one core multiplies Q4_K rows that are in its cache: the yardstick for scaling host time.
double host_core_gbps();

// From now on, the splits of new CPU backends are charged to this emulator's clock.
void watch_cpu_backends(Emulator & emulator);

// For the device's own arithmetic, which takes no host time.
ggml_backend_t unwatched_cpu_backend();

} // namespace lh::emulator
