#pragma once

// The server's use of the prompt cache, in place of llama.cpp's own cache of slots and its checkpoints.
// All of it runs on the server's main thread, between batches.

#include "server-slot-sched.h"

#include <memory>
#include <optional>
#include <set>

struct lh_prompt_cache;

namespace lh {

// A server_slot, which llama.cpp defines in a source file.
struct SlotView {
    template <typename Slot, typename = decltype(Slot::swapped)> SlotView(Slot & slot) :
        id(slot.id), prompt(slot.prompt), task(slot.task.get()), memory(slot.mem), stats(slot.stats), last_used(slot.t_last_used),
        alora_start(slot.alora_invocation_start), sampled(slot.sampled), is_swapped(slot.swapped) {}

    int id;
    server_prompt & prompt;
    const server_task * task; // null if it is idle
    const common_memory & memory;
    const server_slot_stats & stats;
    int64_t last_used;
    int alora_start;
    const llama_token & sampled;
    bool is_swapped;
};

class SlotCache {
  public:
    using Adapters = std::vector<common_adapter_lora_info>;

    // `views` gives all the slots. After a sleep, it takes back what it had in RAM.
    bool attach(llama_context * ctx, llama_context * drafter, const common_params & params, std::function<std::vector<SlotView>()> views);
    // Before the contexts are freed.
    void detach();

    // For a task that arrives. It puts the model's own tokens back into a chat's prompt. The slot is -1 if none is idle.
    int choose_slot(server_task & task, const Adapters & adapters);
    void launch(const SlotView & slot, const server_task & task, const Adapters & adapters);
    // Whether the slot must stay out of this batch.
    bool waits(const SlotView & slot, bool batch_has_adapters) const;
    // Leaves in the slot all of its task's prompt that has been read before. False leaves the slot's own tokens to llama.cpp.
    bool begin_prompt(const SlotView & slot);
    // How many of its prompt's tokens the slot may have after this batch.
    int batch_end(const SlotView & slot);
    void prefilled(const SlotView & slot);
    void replied(const SlotView & slot);

    // Before a slot is emptied or overwritten.
    void store(const SlotView & slot);
    void evict(const SlotView & slot);
    // Before its cells from `position` on are moved. They then differ from a fresh read's, and no other slot may be using them.
    void prepare_shift(const SlotView & slot, int position);

    // A saved slot has the checkpoints of its text, which go through `slot.prompt.checkpoints`.
    void lend_checkpoints(const SlotView & slot);
    void adopt_restored(const SlotView & slot);

    std::string metrics() const;

  private:
    struct Text;
    struct Held {
        uint64_t adapters = 0;
        size_t n_exact = 0;     // the most of its first tokens whose cells are those of a fresh read with these adapters
        std::set<int> forks;    // positions where prompts that wait part from its own
        // Nothing proves that a file's cells are a fresh read's. They get adapters of their own, as do the prompts that continue them.
        llama_tokens restored;
        uint64_t restored_salt = 0;
    };

    Text held(const SlotView & slot) const;
    Text wanted(int id, const server_tokens & prompt, const Adapters & adapters) const;
    uint64_t hash_of(const Adapters & adapters) const;
    void respell(server_task & task, const Adapters & adapters);
    void expect_fork(const SlotView & slot, const server_task & waiting, const Adapters & adapters);
    bool reuses_by_shifting(const SlotView & slot, const Text & had, const Text & prompt) const;
    void make_room(const SlotView & slot);
    void evict_idle();

    std::shared_ptr<lh_prompt_cache> cache_; // it outlives a sleep; null for a model without memory
    llama_context * ctx_ = nullptr;          // null while asleep
    llama_context * drafter_ = nullptr;
    const common_params * params_ = nullptr;
    std::function<std::vector<SlotView>()> views_;
    std::vector<Held> held_; // by slot
    std::optional<std::string> first_versions_;
};

} // namespace lh
