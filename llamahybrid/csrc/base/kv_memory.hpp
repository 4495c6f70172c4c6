// The memory of a KV cache's tensors, where it is theirs only as far as their cells are in use.
#pragma once

#include "ggml-backend.h"

#include <map>

namespace lh {

struct KvMemory {
    // Before so many cells are read or written.
    virtual void hold(uint32_t n_cells) = 0;
    // The same, for a ubatch that has been given its cells. What the later ones hold may be lost.
    virtual void fit(uint32_t n_cells, uint32_t n_tokens) = 0;
    // Zeroes the cells that it holds.
    virtual void clear() = 0;
    virtual void add_memory(std::map<ggml_backend_buffer_type_t, size_t> & total) const = 0;

protected:
    ~KvMemory() = default;
};

} // namespace lh
