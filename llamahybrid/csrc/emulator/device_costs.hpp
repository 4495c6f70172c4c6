// How many kernels ggml-cuda launches for a node, and how long they take. tests/cuda holds the counts
// and the tiles' widths to what ggml-cuda's own code does on an Ada card.
#pragma once

#include "emulator/machine.hpp"
#include "ggml.h"

namespace lh::emulator {

// Also for a fused run that starts with this node.
int count_kernels(const ggml_tensor * node);

// Without the least time of each kernel. A product's ids must have been computed.
double device_seconds(const ggml_tensor * node, const Machine & machine);

} // namespace lh::emulator
