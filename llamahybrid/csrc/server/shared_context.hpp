#pragma once

// With a unified KV cache every slot may use the whole context, so requests that each fit can outgrow it together.
// Before each step the oldest requests get the room. The others are swapped out to RAM, and go on when there is room again.

#include "server-task.h"

#include <algorithm>
#include <functional>

namespace lh {

// What a slot had in the contexts of the model and of the drafter.
class SwappedState {
  public:
    explicit operator bool() const { return is_out_; }

    void swap_out(llama_seq_id sequence, const common_memory & memory) {
        model_ = read(memory.ctx_tgt, sequence);
        drafter_ = read(memory.ctx_dft, sequence);
        memory.seq_rm(sequence, -1, -1);
        is_out_ = true;
    }

    void swap_in(llama_seq_id sequence, const common_memory & memory) {
        if (!write(memory.ctx_tgt, sequence, model_) || !write(memory.ctx_dft, sequence, drafter_)) {
            throw std::runtime_error("a request that had to wait cannot be put back into the context");
        }
        *this = {};
    }

    // For a request that ends while it waits: its tokens are no longer in the context.
    template <typename Slot> void discard(Slot & slot) {
        if (is_out_) {
            slot.prompt_clear();
            *this = {};
        }
    }

  private:
    static std::vector<uint8_t> read(llama_context * ctx, llama_seq_id sequence) {
        if (!ctx || llama_memory_seq_pos_max(llama_get_memory(ctx), sequence) < 0) {
            return {};
        }
        std::vector<uint8_t> state(llama_state_seq_get_size(ctx, sequence));
        if (llama_state_seq_get_data(ctx, state.data(), state.size(), sequence) != state.size()) {
            throw std::runtime_error("a request that has to wait cannot be taken out of the context");
        }
        return state;
    }

    static bool write(llama_context * ctx, llama_seq_id sequence, const std::vector<uint8_t> & state) {
        return state.empty() || llama_state_seq_set_data(ctx, state.data(), state.size(), sequence) == state.size();
    }

    bool is_out_ = false;
    std::vector<uint8_t> model_, drafter_;
};

template <typename Slot> struct SharedContext {
    int n_cells;
    int longest_draft;
    std::function<void(Slot &)> evict; // moves a slot's tokens to the prompt cache

    void share_among(std::vector<Slot> & slots) const {
        std::vector<Slot *> returning;
        int n_free = n_cells;
        for (Slot * slot : oldest_first(slots)) {
            if (awaits_parent(*slot)) {
                slot->prompt_clear(); // the parent's prompt will replace it
                continue;
            }
            const bool runs = n_free == n_cells || !can_wait(*slot) || cells_for(*slot) <= n_free;
            n_free -= runs ? cells_for(*slot) : 0;
            if (!runs && !slot->swapped) {
                SLT_INF(*slot, "%s", "the context is full: this request waits for an earlier one to end\n");
                if (!slot->stats.is_set()) { // its tokens are an earlier request's
                    evict(*slot);
                }
                slot->swapped.swap_out(slot->id, slot->mem);
            } else if (runs && slot->swapped) {
                returning.push_back(slot);
            }
        }
        for (Slot & slot : slots) {
            if (!returning.empty() && !slot.is_processing()) {
                evict(slot);
            }
        }
        for (Slot * slot : returning) {
            slot->swapped.swap_in(slot->id, slot->mem);
        }
    }

  private:
    // A further choice starts when the first has read their prompt.
    static bool awaits_parent(const Slot & slot) { return slot.task->is_child() && !slot.stats.is_set() && slot.task->type != SERVER_TASK_TYPE_DECISION; }

    // Speech runs a decoding loop of its own.
    static bool can_wait(const Slot & slot) {
        const server_task_type type = slot.task->type;
        return type == SERVER_TASK_TYPE_COMPLETION || type == SERVER_TASK_TYPE_INFILL || slot.task->is_stateless();
    }

    int cells_for(const Slot & slot) const { return std::max(slot.prompt.n_tokens(), slot.task->n_tokens()) + 1 + longest_draft; }

    static std::vector<Slot *> oldest_first(std::vector<Slot> & slots) {
        std::vector<Slot *> busy;
        for (Slot & slot : slots) {
            if (slot.is_processing()) {
                busy.push_back(&slot);
            }
        }
        std::sort(busy.begin(), busy.end(), [](const Slot * a, const Slot * b) { return a->task->id < b->task->id; });
        return busy;
    }
};

} // namespace lh
