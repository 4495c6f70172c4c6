// Where to take checkpoints while a prompt is read: at the places where a later prompt is likely to part from it.
// Each costs a copy of the state and cuts a ubatch in two, so there are few.
#pragma once

#include "prompt_cache/piece.hpp"

#include <map>

struct llama_vocab;

namespace lh {

class CheckpointPlan {
public:
    CheckpointPlan() = default;
    // `newest` is the last checkpoint that the prompt has already. It goes another way than all known texts at `fork`.
    CheckpointPlan(const llama_vocab * vocab, const Token * prompt, int n_tokens, int n_reused, int newest, int fork, int n_batch);

    // Another prompt is known to part from this one here.
    void add_fork(int position);

    // The first after `position`, or INT_MAX.
    int next(int position) const;
    // How many prompts are expected to go on from a checkpoint here; -1 if none is planned.
    int expected_uses(int position) const;

private:
    std::map<int, int> uses_; // by position
};

} // namespace lh
