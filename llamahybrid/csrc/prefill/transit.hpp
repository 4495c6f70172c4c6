// The experts that a pass brings to one GPU. There are two sets of slots: the GPU computes with one layer's, while the next layer's arrive.
// An expert crosses PCIe at most once. One that the cache holds is copied within VRAM, and so are those that the cache then keeps.
#pragma once

#include "cache/hybrid_cache.hpp"
#include "prefill/placement.hpp"

#include <array>

namespace lh {

class Transit {
public:
    // A ubatch's place in its pass.
    struct Turn {
        int index, n_ubatches;
        int n_tokens, n_before, n_in_pass;
    };
    using Copies = std::vector<std::pair<int, int>>; // from a slot of the cache to one here

    Transit(HybridCache & cache, int gpu);

    // What the graphs read in place of this matrix. Layers must first be asked for in the order in which they run.
    ggml_tensor * stand_in(int layer, const ggml_tensor * host);

    // Sizes the regions for this many experts of a layer. Call bind() once they are found.
    std::vector<Region *> regions_for(int capacity);
    void bind();
    size_t bytes_for(int capacity) const;

    // Begins a layer, once the GPU has finished with the last but one. While `n_tokens` run, PCIe carries its likeliest experts.
    void open(int layer, int n_tokens);
    // Starts the uploads for a ubatch's experts, as far as they pay. The others are left to the CPU.
    Copies route(int layer, const int32_t * ids, int n_used, const Turn & turn);
    const int32_t * slots_of(int layer) const { return set_of(layer).slot_of.data(); }
    int first_zero_slot() const { return capacity_; }

    // These two queue copies on the GPU's compute stream, after the layer's uploads have been waited for.
    void copy_from_cache(int layer, const Copies & copies);
    void keep_best(int layer);

private:
    struct Set {
        std::vector<Region> regions; // one for each of an expert's matrices
        int pool = -1;               // whose types its bytes have
        std::vector<int32_t> slot_of;
        int n_taken = 0;
        std::vector<int> n_uses;     // by expert, so far
        std::vector<int32_t> routed;
        LayerLoad load;
    };
    struct Layer {
        int set;
        std::vector<ggml_tensor *> banks;
    };

    Set & set_of(int layer) { return sets_[layers_.at(layer).set]; }
    const Set & set_of(int layer) const { return sets_[layers_.at(layer).set]; }
    size_t part_bytes(size_t part, int capacity) const;
    void clear(int layer);
    void upload(int layer, int expert);
    double expert_gb(int layer) const;

    HybridCache & cache_;
    const Layout & layout_;
    DeviceStore & store_;
    std::vector<size_t> largest_; // by matrix, among this GPU's layers
    ggml_context_ptr tensors_;
    std::map<int, Layer> layers_;
    std::array<Set, 2> sets_;
    int capacity_ = 0;
};

} // namespace lh
