// The hybrid cache, as those who borrow its slots see it.
#pragma once

#include "ggml.h"

#include <numeric>
#include <vector>

namespace lh {

inline std::vector<int> slots_from(int first, int count) {
    std::vector<int> slots(count);
    std::iota(slots.begin(), slots.end(), first);
    return slots;
}

// finish_uploads() must come first, and the GPUs' maps are out of date until write_maps().
struct SlotLender {
    virtual void finish_uploads() = 0;
    virtual void withdraw(int pool, const std::vector<int> & slots) = 0;
    virtual void restore(int pool, const std::vector<int> & slots) = 0;
    virtual void write_maps() = 0;
    virtual ggml_tensor * bank(int pool, size_t part) const = 0;

protected:
    ~SlotLender() = default;
};

} // namespace lh
