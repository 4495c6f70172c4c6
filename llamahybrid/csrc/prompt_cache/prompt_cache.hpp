// Keeps what a context has read, so that no prompt is read twice. Python and the server both call it; llamahybrid.h says when.
// Keys and values leave the context only when their place is needed, or for the disk.
#pragma once

#include "llamahybrid.h"
#include "prompt_cache/checkpoint_plan.hpp"
#include "prompt_cache/context_memory.hpp"
#include "prompt_cache/folder.hpp"

namespace lh {

class PromptCache {
public:
    PromptCache(llama_context * ctx, llama_context * drafter, const lh_options & options, const std::string & folder, const std::string & weights);

    Tokens respelled(const lh_sequence & prompt, const lh_reply_parser * parser);
    int begin(const lh_sequence & held, const lh_sequence & prompt, int most, const std::vector<lh_sequence> & others);
    int rewind(const lh_sequence & text);
    int next_checkpoint(int sequence, int position);
    void expect_fork(int sequence, int position);
    void prefilled(const lh_sequence & held);
    void replied(const lh_sequence & text, int n_prompt);
    // From the block that has `from` on; the sequence keeps what is before.
    void store(const lh_sequence & held, int from = 0);
    void flush(const lh_sequence & held);
    void clear();
    void take_ram_from(PromptCache & older);

    // For saved states. Its payload is null if the text has none.
    Piece newest_checkpoint(const lh_sequence & text);
    void add_checkpoint(const lh_sequence & text, Bytes state, bool is_whole, int n_uses);

    bool keeps_drafter() const { return keeps_drafter_; }
    size_t ram_size() const { return ram_.size(); }

private:
    // A piece that a text can use up to `end`. While a copy holds its payload, it is not evicted.
    struct Found {
        Piece piece;
        int end = 0;
    };
    struct Known {
        std::vector<Found> blocks;      // by block; `end` is 0 where there are no keys and values
        std::vector<Found> checkpoints; // by position
        int n_seen = 0;                 // the most tokens that it shares with a known text
    };

    // How many of a text's tokens have their keys and values in the context.
    struct Live {
        int n_kept;        // in its own sequence
        int n_donated = 0; // in another
        int donor = 0;
    };

    Key root_of(const lh_sequence & text) const { return key_after(origin_, &text.adapters, sizeof text.adapters); }
    std::vector<Tier *> tiers();
    Known find(const lh_sequence & text);
    int restore(const lh_sequence & text, int most, Live live, Known & known);
    int try_to_restore(const lh_sequence & text, int most, Live & live, const Known & known);
    std::shared_ptr<const Bytes> payload_of(const Piece & piece);

    // Without payloads.
    std::vector<Piece> blocks_of(const lh_sequence & text);
    Piece record(const lh_sequence & text, Piece::Kind kind, int first_position);
    void forget_inner_checkpoints(int sequence);
    void take_final_checkpoint(const lh_sequence & held);
    void save(const lh_sequence & held, bool waits);

    llama_context * ctx_;
    const llama_vocab * vocab_;
    ContextMemory memory_;
    bool keeps_drafter_;
    Key origin_;
    double now_ = 0; // in RAM, age is counted in prompts, so that what is kept never depends on timing
    Tier ram_;
    std::optional<Folder> folder_;
    std::map<int, CheckpointPlan> plans_; // by sequence
};

} // namespace lh
