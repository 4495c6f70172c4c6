// Takes a batch back that was stopped in a pass, when its first layers have seen all its tokens and the others none.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

struct llama_context;
class llama_batch_allocr;

namespace lh {

class Undo {
public:
    Undo(llama_context & ctx, const llama_batch_allocr & batch);

    // Before the batch, for a memory that cannot rewind. Without this, its sequences are lost.
    void save_states();
    void apply();

private:
    llama_context & ctx_;
    bool can_rewind_;
    std::map<int, int> lengths_; // by sequence, of those that the batch may change
    std::map<int, std::vector<uint8_t>> states_;
};

} // namespace lh
