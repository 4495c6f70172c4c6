#include "speculative/server_drafting.hpp"

#include "log.h"

#include <algorithm>

namespace lh {

namespace {

bool drafts_whole_blocks(common_speculative_type type) {
    return type == COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH || type == COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH2 ||
           type == COMMON_SPECULATIVE_TYPE_DRAFT_DSPARK || type == COMMON_SPECULATIVE_TYPE_DRAFT_LILICORR;
}

} // namespace

bool ServerDrafting::attach(llama_context * drafter, common_params & all_params) {
    common_params_speculative & params = all_params.speculative;
    flags_ = flags_of(all_params).draft;
    longest_ = params.draft.n_max;
    params.ngram_simple.lh_ngrams = flags_.enabled;
    if (!flags_.enabled || !drafter) {
        return true;
    }
    params.ngram_simple.lh_before_drafter = flags_.first_length >= 0;
    params.ngram_simple.size_m = uint16_t(longest_);
    if (std::any_of(params.types.begin(), params.types.end(), drafts_whole_blocks) || params.draft.p_min > 0 || params.draft.probabilistic) { // these read the logits
        if (!flags_.lora.empty()) {
            LOG_ERR("--drafter-lora does not work with DFlash, --spec-draft-p-min or probabilistic drafts\n");
        } else if (!flags_.clusters.empty()) {
            LOG_WRN("the clustered head is off, as --spec-draft-p-min and probabilistic drafts need all the logits\n");
        }
        return flags_.lora.empty();
    }
    params.draft.backend_sampling = false;
    head_.reset(lh_new_head(drafter, /* every_row */ true));
    if (head_ && !flags_.clusters.empty() && !(lh_load_clusters(head_.get(), flags_.clusters.c_str()) && lh_search_clusters(head_.get(), flags_.n_searched))) {
        LOG_WRN("the clustered head is off\n");
    }
    return head_ && (flags_.lora.empty() || lh_load_drafter_lora(head_.get(), flags_.lora.c_str()));
}

void ServerDrafting::begin_step(int n_generating) {
    step_ = {};
    if (!flags_.enabled || n_generating == 0) {
        return;
    }
    std::shared_ptr<lh_lengths> & lengths = lengths_[n_generating];
    if (!lengths) { // a batch of LH_OFFLOAD_BATCH tokens would be taken for a prompt
        const int longest = std::min(longest_, std::max(0, (LH_OFFLOAD_BATCH - 1) / n_generating - 1));
        lengths.reset(lh_new_lengths(longest, flags_.first_length), lh_free_lengths);
    }
    step_.lengths = lengths.get();
    step_.start = lh_now();
    step_.n_tokens = n_generating;
}

int ServerDrafting::length(int most) {
    if (!step_.lengths) {
        return most;
    }
    const int asked = lh_choose_length(step_.lengths, most + 1, flags_.min_output);
    step_.usual = step_.usual && (step_.asked < 0 || step_.asked == asked);
    return step_.asked = asked;
}

void ServerDrafting::verified(int drafted, int accepted, bool is_rerun, bool needs_rerun) {
    step_.n_tokens += drafted;
    step_.accepted.push_back(accepted);
    step_.usual = step_.usual && !is_rerun;
    step_.needs_rerun = step_.needs_rerun || needs_rerun;
}

void ServerDrafting::end_step(llama_context * target, int n_tokens_in_batch) {
    const bool has_prompt = n_tokens_in_batch != step_.n_tokens;
    if (step_.lengths && step_.usual && step_.asked >= 0 && !has_prompt) {
        const double seconds = (lh_now() - step_.start) * (step_.needs_rerun ? 2 : 1);
        lh_record_step(step_.lengths, step_.asked, step_.accepted.data(), int(step_.accepted.size()), seconds, lh_last_miss_rate(target));
    }
}

llama_token sample_draft(common_sampler * sampler, llama_context * drafter, int index, llama_seq_id sequence) {
    const llama_token choice = lh_choice_of(drafter, sequence);
    return choice >= 0 ? choice : common_sampler_sample(sampler, drafter, index, true);
}

const llama_token_data_array * draft_candidates(common_sampler * sampler, llama_context * drafter, llama_seq_id sequence) {
    thread_local llama_token_data only;
    thread_local const llama_token_data_array certain = { &only, 1, 0, true };
    only = { lh_choice_of(drafter, sequence), 0, 1 };
    return only.id >= 0 ? &certain : common_sampler_get_candidates(sampler, true);
}

void draft_ngram(common_speculative_draft_params & params, bool only_if_sure) {
    llama_tokens & draft = *params.result;
    draft.resize(params.n_max);
    draft.resize(lh_draft_ngram(params.prompt->data(), int(params.prompt->size()), params.id_last, params.n_max, only_if_sure, draft.data()));
}

} // namespace lh
