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

int n_uploaded_during(double flops, double input_bytes, size_t expert_bytes, const lh_prefill_rates & rates) {
    constexpr double MATMUL_SHARE = 0.7; // of a layer's time on the device
    const double bytes = flops / MATMUL_SHARE / (rates.tflops * 1e3) * rates.pcie_gbps + input_bytes;
    return int(std::min(bytes / double(expert_bytes), 1e6));
}

} // namespace lh
