// Gives llama-server the draft lengths, the head, the LoRA and the n-grams that Python drafts with.
// Without --spec-llamahybrid, all is as in llama.cpp.
#pragma once

#include "flags/flags.hpp"
#include "sampling.h"
#include "speculative.h"

#include <map>
#include <memory>

namespace lh {

class ServerDrafting {
public:
    // Before common_speculative_init. `drafter` may be null. False, with the reason logged, on failure.
    bool attach(llama_context * drafter, common_params & params);
    void detach() { head_.reset(); }

    void begin_step(int n_generating);
    // `most` is the server's own limit for the slot.
    int length(int most);
    // After a checkpoint's rollback, the accepted tokens run again.
    void verified(int drafted, int accepted, bool is_rerun, bool needs_rerun);
    void end_step(llama_context * target, int n_tokens_in_batch);

private:
    struct Step {
        lh_lengths * lengths = nullptr;
        double start = 0;
        int n_tokens = 0;
        int asked = -1;
        std::vector<int> accepted;
        bool usual = true, needs_rerun = false;
    };

    std::unique_ptr<lh_head, void (*)(lh_head *)> head_ = { nullptr, lh_free_head };
    std::map<int, std::shared_ptr<lh_lengths>> lengths_; // by the number of replies at once, as that sets a step's cost
    Step step_;
    DraftFlags flags_;
    int longest_ = 0;
};

// In place of common_sampler_sample and common_sampler_get_candidates, for a drafter that may have our head.
llama_token sample_draft(common_sampler * sampler, llama_context * drafter, int index, llama_seq_id sequence);
const llama_token_data_array * draft_candidates(common_sampler * sampler, llama_context * drafter, llama_seq_id sequence);

// In place of llama.cpp's simple n-grams. They also get the first turn before a drafter whose length adapts.
void draft_ngram(common_speculative_draft_params & params, bool only_if_sure);

} // namespace lh
