// Prefill offload: a layer of a large batch claims the coldest slots for the missing experts that many tokens use.
//   device: ... attention, router        PCIe carries the layer's likeliest experts meanwhile
//   CPU:    the experts of few tokens    PCIe carries the rest meanwhile
//   device: slot lookup, hits, sum
// What has crossed stays for as long as its score allows, so a prompt warms up the cache as it goes.
#include "cache/hybrid_cache.hpp"

#include <algorithm>

namespace lh {

void HybridCache::split_misses(Layer & layer, const MissOp::Operand & ids) {
    layer.note_routing(ids);
    std::vector<int> n_uses(layout_.n_expert);
    for (const int32_t expert : layer.routed) {
        ++n_uses[expert];
    }
    policy_.count(layer.index, layer.routed.data(), layer.n_used, int(ids.ne[1]));
    layer.routed.clear();
    map_uploads();

    std::vector<int> missing = policy_.absent(layer.index), missing_uses;
    missing.erase(std::remove_if(missing.begin(), missing.end(), [&](int expert) { return n_uses[expert] == 0; }), missing.end());
    std::stable_sort(missing.begin(), missing.end(), [&](int a, int b) { return n_uses[a] > n_uses[b]; });
    for (const int expert : missing) {
        missing_uses.push_back(n_uses[expert]);
    }
    const bool pinned = layer.store->is_pinned(layout_.layers[layer.index].parts[0]);
    missing.resize(n_worth_uploading(missing_uses, rates_, pinned));
    const std::vector<Swap> claimed = policy_.claim_coldest(layer.index, missing, layer.index);
    unmap_and_queue(claimed);
    unmap_and_queue(policy_.displace(layer.index, { missing.begin() + claimed.size(), missing.end() }, n_uses));
    map_uploads(); // early, for the CPU's op to skip them; the device reads none before start_hits
    flush(/* in_background */ true);
    if (pinned) {
        layer.store->uploader().send_rest();
    }
}

void HybridCache::start_hits(Layer & layer, int64_t n_tokens) {
    wait_for_uploads();
    const auto next = std::find_if(layers_.begin() + layer.index + 1, layers_.end(), [](const auto & each) { return each->store; });
    // The model's last layer sees only the tokens that want logits.
    if (next != layers_.end() && (*next)->offloads_prefill && (*next)->index < last_layer_) {
        const size_t expert_bytes = layout_.pools[layout_.layers[(*next)->index].pool].expert_bytes;
        const double input_bytes = double(n_tokens * layout_.layers[layer.index].parts[0]->ne[0] * sizeof(float));
        std::vector<int> likeliest = policy_.absent((*next)->index);
        likeliest.resize(std::min<size_t>(likeliest.size(), n_uploaded_during(layer_flops_ * double(n_tokens), input_bytes, expert_bytes, rates_)));
        unmap_and_queue(policy_.claim_coldest((*next)->index, likeliest, layer.index));
        flush(/* in_background */ true);
    }
}

} // namespace lh
