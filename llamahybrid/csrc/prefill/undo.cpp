#include "prefill/undo.hpp"

#include "llama-batch.h"
#include "llama-context.h"
#include "prompt_cache/context_memory.hpp"

namespace lh {

Undo::Undo(llama_context & ctx, const llama_batch_allocr & batch) : ctx_(ctx) {
    const ContextMemory memory(&ctx);
    can_rewind_ = memory.has_blocks() && !memory.needs_checkpoints();
    for (int sequence = 0; sequence < LLAMA_MAX_SEQ; ++sequence) {
        if (batch.seq_pos_min(sequence) >= 0) {
            lengths_[sequence] = memory.length(sequence);
        }
    }
    // A ubatch of several sequences moves the recurrent states of others out of its way.
    const bool moves_others = !can_rewind_ && lengths_.size() > 1;
    for (int sequence = 0; moves_others && sequence < int(ctx.n_seq_max()); ++sequence) {
        lengths_[sequence] = memory.length(sequence);
    }
}

void Undo::save_states() {
    ggml_backend_sched_synchronize(ctx_.get_sched());
    for (const auto & [sequence, length] : lengths_) {
        if (!can_rewind_ && length > 0) {
            std::vector<uint8_t> state(ctx_.state_seq_get_size(sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
            state.resize(ctx_.state_seq_get_data(sequence, state.data(), state.size(), LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
            states_[sequence] = std::move(state);
        }
    }
}

void Undo::apply() {
    llama_memory_i & memory = *ctx_.get_memory();
    for (const auto & [sequence, length] : lengths_) {
        const std::vector<uint8_t> & state = states_[sequence];
        const bool has_state = can_rewind_ || (!state.empty() && ctx_.state_seq_set_data(sequence, state.data(), state.size(), LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
        if (!has_state || !memory.seq_rm(sequence, length, -1)) {
            memory.seq_rm(sequence, -1, -1);
        }
    }
}

} // namespace lh
