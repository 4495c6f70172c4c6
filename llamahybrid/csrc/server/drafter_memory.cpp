#include "server/drafter_memory.hpp"

#include "llamahybrid.h"

#include <algorithm>

namespace lh {

void bring_drafter_to(const llama_tokens & text, int n_valid, llama_context * drafter, int sequence, const common_params_speculative & params) {
    const auto is = [&](common_speculative_type type) { return std::count(params.types.begin(), params.types.end(), type) > 0; };
    const llama_memory_t memory = llama_get_memory(drafter);
    const auto length = [&] { return llama_memory_seq_pos_max(memory, sequence) + 1; };
    const auto clear = [&] { llama_memory_seq_rm(memory, sequence, -1, -1); };
    if (!llama_memory_seq_rm(memory, sequence, n_valid, -1)) {
        clear();
    }

    // A model of its own can read what it lacks, from the last image on. The others need the model's states.
    const int end = int(text.size()), after_images = int(std::find_if(text.rbegin(), text.rend(), [](llama_token token) { return token < 0; }).base() - text.begin());
    if (is(COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE)) {
        if (length() < after_images) {
            clear();
        }
        lh_batch batch = {};
        batch.sequence = sequence;
        for (batch.position = std::max(length(), after_images); batch.position < end; batch.position += batch.n_entries) {
            batch.n_entries = batch.first_output = std::min(end - batch.position, int(llama_n_batch(drafter)));
            batch.tokens = text.data() + batch.position;
            if (lh_run_batch(drafter, &batch) != 0) {
                break;
            }
        }
    }
    // A sequence may start anywhere, but may have no gap. EAGLE writes each cell one token late.
    if (length() + is(COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3) < end) {
        clear();
    }
}

} // namespace lh
