// Moves parts of a sequence into and out of a context's memory, whatever kind that is.
#pragma once

#include "prompt_cache/piece.hpp"

#include <optional>

class llama_kv_cache;
struct llama_context;
struct llama_memory_i;

namespace lh {

// Of the layers that attend to the whole text. Null if there is none, or if the memory is of a kind that we do not know.
llama_kv_cache * full_attention_cache(llama_memory_i & memory);

class ContextMemory {
public:
    explicit ContextMemory(llama_context * ctx);

    // The drafter's keys and values then go wherever the model's do. False if its memory is not a plain KV cache.
    bool add_drafter(llama_context * drafter);

    // Whether a sequence cannot be rewound.
    bool needs_checkpoints() const { return needs_checkpoints_; }
    // Otherwise it is a kind of memory that can only be copied whole.
    bool has_blocks() const { return has_blocks_; }
    bool has_kv() const { return !has_blocks_ || !caches_.empty(); }
    // Whether two sequences can use the same cells.
    bool can_share() const;
    // Of one sequence's recurrent state and sliding window. It works in a dry run too.
    size_t checkpoint_size() const;
    // All that the layout of its payloads depends on.
    std::vector<int64_t> layout() const;

    int length(int sequence) const;
    bool can_cut(int sequence, int position) const;
    bool cut(int sequence, int position);
    bool load_checkpoint(int sequence, const Bytes & state, bool is_whole, int position);
    bool append_block(int sequence, int start, const Bytes & block);
    void share(int donor, int sequence, int n_tokens);
    void clear(int sequence);

    Bytes read_checkpoint(int sequence, bool is_whole) const;
    // Nothing if a sliding window has lost the cells.
    std::optional<Bytes> read_block(int sequence, int from, int to) const;

private:
    std::vector<llama_kv_cache *> all_caches() const;
    void synchronize() const;

    llama_context * ctx_;
    llama_context * drafter_ = nullptr;
    std::vector<llama_kv_cache *> caches_, drafter_caches_; // those that keep every position
    int window_;
    bool is_recurrent_, has_blocks_ = true, needs_checkpoints_;
};

} // namespace lh
