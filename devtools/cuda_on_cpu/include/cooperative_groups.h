// Blocks run one after another, so the device says that it has no cooperative launches.
#pragma once

#include "cuda_on_cpu.hpp"

namespace cooperative_groups {

struct grid_group {
    void sync() const { cuda_on_cpu::fail("a kernel waits for its whole grid"); }
};

inline grid_group this_grid() { return {}; }

} // namespace cooperative_groups
