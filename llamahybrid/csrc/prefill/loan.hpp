// The VRAM that a pass borrows from the cache on one GPU: the first slots of its largest pool.
// Nothing is freed or allocated, so no other program can take the memory meanwhile, and no driver can move it to RAM.
#pragma once

#include "cache/hybrid_cache.hpp"
#include "ggml-backend-impl.h"
#include "prefill/placement.hpp"

#include <deque>
#include <optional>

namespace lh {

class Loan {
public:
    Loan(HybridCache & cache, int gpu);

    size_t most_bytes() const;
    size_t bytes() const { return n_slots_ * cache_.layout().pools[pool_].expert_bytes; }

    // Finds these regions in as few slots as will do, whose experts leave the cache. False if the pool is too small.
    bool take(std::vector<Region *> regions);

    // The GPU must have finished with the regions. HybridCache::end_pass must follow.
    void give_back();

private:
    // Each region's bank and offset.
    std::optional<std::vector<std::pair<size_t, size_t>>> pack(const std::vector<Region *> & regions, int n_slots) const;

    HybridCache & cache_;
    int pool_, n_slots_ = 0;
    std::vector<ggml_tensor *> banks_; // one for each of an expert's matrices
    std::deque<ggml_backend_buffer> buffers_;
};

} // namespace lh
