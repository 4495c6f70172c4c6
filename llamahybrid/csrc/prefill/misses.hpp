// The CPU's part of a ubatch's layer in a pass. Only the tokens that have a miss leave the GPU, and only their sums go back.
#pragma once

#include "prefill/pass_graph.hpp"

namespace lh {

// Thrown to leave a pass. The reason has been logged, if there is one.
struct Stopped {
    ggml_status status;
};

// Pinned memory for one ubatch, in the shapes of a cut's tensors.
struct CutData {
    int32_t * ids, * slots, * miss_rows;
    float * misses;
};

// Fills the rest of `data` from its ids, and returns how many tokens have a miss. `inputs` has room for the cut's input.
int compute_misses(const Cut & cut, const Transit & transit, const CutData & data, char * inputs, MissOp & op, ggml_backend_t cpu);

} // namespace lh
