// How the experts that a prefill batch misses are split between PCIe and the CPU. The rates are fixed at the
// load, so the split depends on the tokens alone.
#pragma once

#include "llamahybrid.h"

#include <cstddef>
#include <vector>

namespace lh {

// How many of the first to upload. `n_uses` descends. Copies from pinned memory run while the CPU computes.
int n_worth_uploading(const std::vector<int> & n_uses, const lh_prefill_rates & rates, bool pinned);

// How many experts PCIe carries while the device does this much arithmetic, and then sends the next layer's input.
int n_uploaded_during(double flops, double input_bytes, size_t expert_bytes, const lh_prefill_rates & rates);

} // namespace lh
