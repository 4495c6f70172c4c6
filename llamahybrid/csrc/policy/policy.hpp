// Decides which experts live in the cache. Bookkeeping only: no device, no clock, no threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

namespace lh {

constexpr int32_t NO_SLOT = -1;

// Slots shared by the layers whose experts have one layout on one device.
struct Pool {
    std::vector<int> layers;
    int n_slots = 0;
    size_t expert_bytes = 0;
    int n_shared_slots = 0; // the last ones, which the KV cache takes as it fills
};

struct PolicyTuning {
    float margin = 2.0f; // by which a newcomer must outscore the expert it evicts
    bool heeds_prompts = true;
};

struct ExpertId {
    int layer = -1;
    int expert = -1;
};

struct Swap {
    ExpertId in;
    ExpertId out; // layer -1 for a slot that was free
    int slot;
};

// A step is: commit(), begin_batch(), count() for each layer, end_batch().
// Both begin_batch() and end_batch() unmap experts and return those to upload in their place,
// which stay invisible until the next commit().
class Policy {
public:
    Policy(int n_layer, int n_expert, std::vector<Pool> pools, double bytes_per_token, PolicyTuning tuning = {});

    std::vector<Swap> start_from(std::vector<float> scores);
    // Gives the free slots to the first layers, which a prompt runs before it claims any.
    std::vector<Swap> fill();
    std::vector<Swap> begin_batch(int n_tokens, int n_outputs);
    void count(int layer, const int32_t * ids, int n_used, int n_tokens);
    std::vector<Swap> end_batch();
    std::vector<Swap> commit();

    // Within a batch: gives these experts the coldest slots, as far as there are any, whatever their scores.
    // It evicts from neither their own layer nor the one that the device is about to run.
    std::vector<Swap> claim_coldest(int layer, const std::vector<int> & experts, int running_layer);
    // The same, when a pool of few layers has no more to give: they take the slots of their own layer's
    // experts that the batch uses less than half as often. `experts` descends by `n_uses`.
    std::vector<Swap> displace(int layer, const std::vector<int> & experts, const std::vector<int> & n_uses);
    // For memory that a pass or the KV cache needs. The pool's coldest experts leave, and the others move out of these slots.
    // Returns the moves, as slots from and to. This and the next two take effect at once.
    std::vector<std::pair<int, int>> withdraw(int pool, const std::vector<int> & slots);
    // They are refilled once the prompt has ended, with so many bytes for each batch.
    void restore(int pool, const std::vector<int> & slots, double refill_bytes);
    // In a pass, the layer's best among those that are `at_hand` take the places of colder experts, of layers that the pass has left.
    std::vector<Swap> keep_best(int layer, const int32_t * at_hand);
    // In place of end_batch().
    void end_pass();

    // The layer's experts that have no slot, highest score first.
    std::vector<int> absent(int layer) const;

    // The slot of each expert of the layer, or NO_SLOT.
    const int32_t * slots_of(int layer) const { return &slot_of_[index({ layer, 0 })]; }
    int n_usable_slots(int pool) const;
    bool in_prompt() const { return in_prompt_; }
    float score(ExpertId id) const { return scores_[index(id)]; }
    const std::vector<float> & scores() const { return scores_; }

private:
    size_t index(ExpertId id) const { return size_t(id.layer) * n_expert_ + id.expert; }
    ExpertId expert_at(int index) const { return { index / n_expert_, index % n_expert_ }; }
    Swap take_slot(int index, int slot);
    void decay(int layer, float factor);
    std::vector<Swap> swap_in(std::vector<int> candidates, double & credit, float margin);
    std::vector<Swap> swap_in_best(float margin, double credit = std::numeric_limits<double>::infinity());
    std::vector<Swap> warm_up();

    int n_expert_;
    std::vector<Pool> pools_;
    double bytes_per_token_;
    double largest_expert_ = 0;
    PolicyTuning tuning_;

    std::vector<int> pool_of_; // by layer; -1 where not cached
    std::vector<float> scores_;
    std::vector<int32_t> slot_of_;
    std::vector<std::vector<int>> tenants_; // by pool and slot: an expert's index, VACANT or WITHDRAWN
    std::vector<Swap> uploading_;
    std::vector<int> missed_;
    std::vector<bool> counted_; // by layer, in this batch
    double credit_ = 0;         // bytes that may be uploaded
    double refill_bytes_ = 0;   // for each batch, until the restored slots are in use again
    int n_tokens_ = 0;
    bool in_prompt_ = false;
    bool starts_prompt_ = false;
    bool ends_prompt_ = false;
    bool warm_up_pending_ = false;
};

} // namespace lh
