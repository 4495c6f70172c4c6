#include "policy/prefill_split.hpp"

#include <algorithm>
#include <limits>

namespace lh {

int n_worth_uploading(const std::vector<int> & n_uses, const lh_prefill_rates & rates, bool pinned) {
    const double from_ram = double(n_uses.size()) / rates.read_gbps; // whichever way they go
    double on_cpu = 0, least = std::numeric_limits<double>::infinity();
    int best = 0;
    for (int n = int(n_uses.size()); n >= 0; --n) { // a tie goes to PCIe, which also fills the cache
        const double on_pcie = n / rates.pcie_gbps;
        if (const double time = pinned ? std::max({ on_pcie, on_cpu, from_ram }) : on_pcie + on_cpu; time < least) {
            least = time;
            best = n;
        }
        on_cpu += n ? 1 / rates.read_gbps + (n_uses[n - 1] - 1) / rates.batch_gbps : 0;
    }
    return best;
}

int n_worth_uploading(const std::vector<double> & cpu_seconds, double upload_seconds, const LayerLoad & load, bool pinned) {
    double on_cpu = load.cpu, least = std::numeric_limits<double>::infinity();
    int best = 0;
    for (int n = int(cpu_seconds.size()); n >= 0; --n) { // what hides behind the GPU's work is free, and spares the GPU the CPU's results
        const double on_pcie = load.pcie + n * upload_seconds;
        if (const double time = std::max(load.gpu, pinned ? std::max(on_pcie, on_cpu) : on_pcie + on_cpu); time < least) {
            least = time;
            best = n;
        }
        on_cpu += n ? cpu_seconds[n - 1] : 0;
    }
    return best;
}

// Uses are skewed, so few experts are left to the CPU only when their mean is well above what an upload is worth.
double share_on_gpu(double n_uses, const lh_prefill_rates & rates) {
    constexpr double WELL_ABOVE = 7, LEAST_SHARE = 0.5;
    const double n_worth_an_upload = 1 + std::max(0.0, 1 / rates.pcie_gbps - 1 / rates.read_gbps) * rates.batch_gbps;
    return std::clamp(n_uses / (WELL_ABOVE * n_worth_an_upload), LEAST_SHARE, 1.0);
}

double cpu_seconds_per_gb(double n_uses, double n_ubatches, const lh_prefill_rates & rates) {
    return n_ubatches / rates.read_gbps + (n_uses - n_ubatches) / rates.batch_gbps;
}

double gpu_seconds(double flops, const lh_prefill_rates & rates) {
    constexpr double MATMUL_SHARE = 0.7; // of a layer's time on the device
    return flops / MATMUL_SHARE / (rates.tflops * 1e12);
}

int n_uploaded_during(double flops, double input_bytes, size_t expert_bytes, const lh_prefill_rates & rates) {
    const double bytes = gpu_seconds(flops, rates) * rates.pcie_gbps * 1e9 + input_bytes;
    return int(std::min(bytes / double(expert_bytes), 1e6));
}

} // namespace lh
