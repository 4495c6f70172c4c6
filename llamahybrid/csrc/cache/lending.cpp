// The cache's part in a pass: it lends slots, and takes them back.
#include "cache/hybrid_cache.hpp"

#include <algorithm>

namespace lh {

namespace {

constexpr double REFILL_SECONDS = 300e-6; // of PCIe's time for each layer of a batch, which is less than a token takes there

} // namespace

bool HybridCache::gains_by_passes() const {
    return std::all_of(layers_.begin(), layers_.end(), [](const auto & layer) { return !layer->store || layer->takes_uploads; });
}

void HybridCache::begin_pass(int n_tokens, int n_outputs) {
    wait_for_uploads();
    policy_.commit();
    policy_.begin_batch(std::max<int>(n_tokens, LH_OFFLOAD_BATCH), n_outputs); // a prompt, however short its last pass
    if (ram_) {
        ram_->in_pass = true;
    }
}

void HybridCache::lend(int pool, int n_slots) {
    const int layer = layout_.pools[pool].layers[0];
    const DeviceStore & store = *layers_[layer]->store;
    for (const auto & [from, to] : policy_.lend(pool, n_slots)) {
        for (const ggml_tensor * part : layout_.layers[layer].parts) {
            store.copy_matrix(store.bank(part), from, store.bank(part), to);
        }
    }
}

void HybridCache::end_pass() {
    policy_.end_pass(rates_.pcie_gbps * 1e9 * REFILL_SECONDS * (last_layer_ + 1));
    for (const auto & layer : layers_) {
        for (int expert = 0; layer->store && expert < layout_.n_expert; ++expert) {
            layer->store->map({ layer->index, expert }, policy_.slots_of(layer->index)[expert]);
        }
    }
    flush(/* in_background */ false);
    if (ram_) {
        ram_->in_pass = false;
    }
    if (profile_ && (!ram_ || ram_->failure().empty())) {
        profile_->update(policy_.scores());
    }
}

} // namespace lh
