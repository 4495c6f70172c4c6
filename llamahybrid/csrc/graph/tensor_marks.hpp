// Marks that the hybrid cache puts on graph nodes, for ggml's scheduler.
#pragma once

#include <cstdint>

namespace lh {

// Bits of ggml_tensor::flags, well above ggml's own. tests/install/test_upstream.py fails if ggml takes one.
enum TensorMark : int32_t {
    // The scheduler starts a split here, so it can copy earlier results to the host first.
    STARTS_SPLIT = 1 << 24,
    // Host data that stays untouched until its reader has run: it is queued on the reader's stream.
    SENT_WITHOUT_WAITING = 1 << 25,
    // A custom op whose user data is a HostSteps.
    HAS_HOST_STEPS = 1 << 27,
};

} // namespace lh
