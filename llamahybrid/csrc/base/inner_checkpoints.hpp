// Checkpoints that a context takes inside a batch, while it runs the batch layer by layer. The prompt cache orders and collects them.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

namespace lh {

struct InnerCheckpoints {
    // Both by sequence. A position is the number of tokens before it.
    std::map<int, std::set<int>> wanted;                      // of the sequence's next batch
    std::map<int, std::map<int, std::vector<uint8_t>>> taken; // in the last batch, as LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY gives them
};

} // namespace lh
