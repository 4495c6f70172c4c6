// How the experts that a prefill batch misses are split between PCIe and the CPU. The rates are fixed at the
// load, so the split depends on the tokens alone.
#pragma once

#include "llamahybrid.h"

#include <cstddef>
#include <vector>

namespace lh {

// How many of the first to upload. `n_uses` descends. Copies from pinned memory run while the CPU computes.
int n_worth_uploading(const std::vector<int> & n_uses, const lh_prefill_rates & rates, bool pinned);

// The seconds that a layer of a pass has cost each of them so far. The GPU's are for the whole layer.
struct LayerLoad {
    double pcie = 0, cpu = 0, gpu = 0;
};

// The same within a pass, where the GPU works meanwhile. `cpu_seconds` descends, and is what each expert would cost the CPU in the rest of the layer.
int n_worth_uploading(const std::vector<double> & cpu_seconds, double upload_seconds, const LayerLoad & load, bool pinned);

// Of a layer's experts, at most, that a pass should make room for on the GPU. Each has `n_uses` on average.
double share_on_gpu(double n_uses, const lh_prefill_rates & rates);

// For an expert that so many tokens use, in so many ubatches.
double cpu_seconds_per_gb(double n_uses, double n_ubatches, const lh_prefill_rates & rates);
// Of a layer whose matrix products are this much arithmetic.
double gpu_seconds(double flops, const lh_prefill_rates & rates);

// How many experts PCIe carries while the device does this much arithmetic, and then sends the next layer's input.
int n_uploaded_during(double flops, double input_bytes, size_t expert_bytes, const lh_prefill_rates & rates);

} // namespace lh
