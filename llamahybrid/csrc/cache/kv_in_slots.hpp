// Lets experts use the part of the KV cache that the conversation has not reached.
//
// The KV tensors lie inside a pool's banks, whose slots they take one by one as their cells come into use:
//   gate bank | experts ... | K of layer 3 -> experts | V of layer 7 -> experts  |
//   up bank   | experts ... | V of layer 3 -> experts | K of layer 11 -> experts |
//   down bank | experts ... | K of layer 7 -> experts | V of layer 11 -> experts |
// Nothing is freed or allocated after the load, so the whole context always fits, and no address changes.
#pragma once

#include "base/kv_memory.hpp"
#include "cache/layout.hpp"
#include "cache/slot_lender.hpp"
#include "ggml-backend-impl.h"

#include <deque>

class llama_kv_cache;
struct llama_memory_i;

namespace lh {

class KvInSlots final : public KvMemory {
public:
    // Enlarges the layout's pools by as much of the KV cache as suits them. Null `memory` leaves it alone.
    KvInSlots(SlotLender & cache, Layout & layout, llama_memory_i * memory);

    // The KV cache must still be empty. It gives its memory up before the banks are allocated, and moves in afterwards.
    void move_out();
    void move_in();

    void hold(uint32_t n_cells) override { resize(n_cells, /* may_shrink */ false); }
    void fit(uint32_t n_cells, uint32_t n_tokens) override;
    void clear() override;
    void add_memory(std::map<ggml_backend_buffer_type_t, size_t> & total) const override;
    size_t bytes_on(ggml_backend_buffer_type_t buft) const;

private:
    // Slots that one KV tensor in each bank grows into.
    struct Range {
        int pool, first_slot, n_slots;
        std::vector<ggml_tensor *> tensors; // by bank
        int n_held = 0;
    };

    std::vector<ggml_tensor *> tensors_on(ggml_backend_buffer_type_t buft) const;
    void add_ranges(Layout & layout, int pool);
    size_t start_in_bank(const Range & range, size_t bank) const;
    int n_slots_for(const Range & range, uint32_t n_cells) const;
    void resize(uint32_t n_cells, bool may_shrink);
    void zero(const Range & range, int from, int to) const;

    SlotLender & cache_;
    const Layout & layout_;
    llama_kv_cache * kv_;
    std::vector<Range> ranges_;
    std::deque<ggml_backend_buffer> buffers_;
};

} // namespace lh
