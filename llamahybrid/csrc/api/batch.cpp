#include "base/failure.hpp"
#include "llama-ext.h"
#include "llamahybrid.h"

#include <memory>
#include <stdexcept>

namespace {

void fill(llama_batch_ext * to, const lh_batch & from) {
    for (int i = 0; i < from.n_entries; ++i) {
        const llama_embd row = { from.rows ? from.rows + size_t(i) * from.width : nullptr, 1, size_t(from.width) };
        const llama_pos at = from.position + i, position[] = { at, at, at, 0 };
        const int index = from.tokens ? llama_batch_ext_add_token(to, from.sequence, from.tokens[i]) : llama_batch_ext_add_embd(to, from.sequence, row);
        const auto set_row = from.rows_are_states ? llama_batch_ext_set_embd_state : llama_batch_ext_set_embd_token;
        if (index < 0 || (from.tokens && from.rows && !set_row(to, index, row))) {
            throw std::runtime_error("the model refuses its input");
        }
        llama_batch_ext_set_pos(to, index, position);
        llama_batch_ext_set_output_logits(to, index, i >= from.first_output);
    }
}

void fill(llama_batch_ext * to, const lh_entry * entries, int n_entries) {
    for (const lh_entry * entry = entries; entry < entries + n_entries; ++entry) {
        const llama_pos position[] = { entry->position, entry->position, entry->position, 0 };
        const int index = llama_batch_ext_add_token(to, entry->sequence, entry->token);
        if (index < 0) {
            throw std::runtime_error("the model refuses its input");
        }
        llama_batch_ext_set_pos(to, index, position);
        llama_batch_ext_set_output_logits(to, index, entry->is_output);
    }
}

template <typename... Entries> int run(llama_context * ctx, llama_process_type type, Entries... entries) {
    int status = -1;
    lh::logging_failure([&] {
        const std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch(llama_batch_ext_init(ctx), llama_batch_ext_free);
        fill(batch.get(), entries...);
        status = llama_process(ctx, type, batch.get());
    });
    return status;
}

} // namespace

int lh_run_batch(llama_context * ctx, const lh_batch * entries) {
    return run(ctx, entries->encode ? LLAMA_PROCESS_TYPE_ENCODE : LLAMA_PROCESS_TYPE_DECODE, *entries);
}

int lh_run_entries(llama_context * ctx, const lh_entry * entries, int n_entries) {
    return run(ctx, LLAMA_PROCESS_TYPE_DECODE, entries, n_entries);
}
