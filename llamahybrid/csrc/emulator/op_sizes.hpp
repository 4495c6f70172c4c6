// How much an op reads, writes and computes, on whichever device.
#pragma once

#include "ggml.h"

#include <map>

namespace lh::emulator {

// Views do none.
bool does_work(const ggml_tensor * node);

int32_t id_at(const ggml_tensor * ids, int64_t position, int64_t token);
// By expert. The ids must have been computed.
std::map<int32_t, int> count_uses(const ggml_tensor * ids);

// Without the gaps of a view, or the repeats of a broadcast.
size_t dense_bytes(const ggml_tensor * tensor);
size_t bytes_moved(const ggml_tensor * op);
double flops(const ggml_tensor * op);

} // namespace lh::emulator
