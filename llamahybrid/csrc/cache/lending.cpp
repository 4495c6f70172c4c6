// The cache lends slots to a pass or to the KV cache, and takes them back.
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
    finish_uploads();
    policy_.begin_batch(std::max<int>(n_tokens, LH_OFFLOAD_BATCH), n_outputs); // a prompt, however short its last pass
    if (ram_) {
        ram_->in_pass = true;
    }
}

void HybridCache::finish_uploads() {
    wait_for_uploads();
    policy_.commit();
}

ggml_tensor * HybridCache::bank(int pool, size_t part) const {
    return stores_[layout_.gpu_of_pool[pool]]->bank(layout_.parts_of(pool)[part]);
}

void HybridCache::withdraw(int pool, const std::vector<int> & slots) {
    for (const auto & [from, to] : policy_.withdraw(pool, slots)) {
        for (size_t part = 0; part < layout_.parts_of(pool).size(); ++part) {
            stores_[layout_.gpu_of_pool[pool]]->copy_matrix(bank(pool, part), from, bank(pool, part), to);
        }
    }
}

void HybridCache::restore(int pool, const std::vector<int> & slots) {
    policy_.restore(pool, slots, rates_.pcie_gbps * 1e9 * REFILL_SECONDS * (last_layer_ + 1));
}

void HybridCache::write_maps() {
    for (const auto & layer : layers_) {
        for (int expert = 0; layer->store && expert < layout_.n_expert; ++expert) {
            layer->store->map({ layer->index, expert }, policy_.slots_of(layer->index)[expert]);
        }
    }
    flush(/* in_background */ false);
}

void HybridCache::end_pass() {
    policy_.end_pass();
    write_maps();
    if (ram_) {
        ram_->in_pass = false;
    }
    if (profile_ && (!ram_ || ram_->failure().empty())) {
        profile_->update(policy_.scores());
    }
}

} // namespace lh
