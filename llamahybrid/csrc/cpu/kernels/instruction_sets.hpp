#pragma once

#include "cpu/kernels/row_kernel.hpp"

#include <vector>

namespace lh {

// Those that the build has and this processor runs, fastest first.
std::vector<InstructionSet> instruction_sets();

} // namespace lh
