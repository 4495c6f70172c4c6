// What ggml's scheduler lets the hybrid cache do around the CPU's op, on the scheduler's own thread.
#pragma once

#include "ggml-impl.h"
#include "graph/tensor_marks.hpp"

#include <cstring>

namespace lh {

// The user data of a custom op that is marked HAS_HOST_STEPS.
struct HostSteps {
    // The op's inputs are still on the device, so the thread is idle.
    virtual void on_idle(ggml_tensor * op) = 0;
    // They have arrived.
    virtual void before(ggml_tensor * op) = 0;
    // The fast path: if every expert is a hit, it finishes the op without waking a thread, and says so.
    virtual bool finish_if_all_hit(ggml_tensor * op) = 0;
    // The op is done, and the next split has not been queued.
    virtual void after(ggml_tensor * op) = 0;

protected:
    ~HostSteps() = default;
};

inline HostSteps * host_steps_of(const ggml_tensor * op) {
    if (!(op->flags & HAS_HOST_STEPS)) {
        return nullptr;
    }
    ggml_custom_op_params params;
    std::memcpy(&params, op->op_params, sizeof(params));
    return static_cast<HostSteps *>(params.userdata);
}

inline void take_step(const ggml_cgraph & split, void (HostSteps::*step)(ggml_tensor *)) {
    if (HostSteps * steps = split.n_nodes > 0 ? host_steps_of(split.nodes[0]) : nullptr) {
        (steps->*step)(split.nodes[0]);
    }
}

inline bool finish_if_all_hit(const ggml_cgraph & split) {
    HostSteps * steps = split.n_nodes == 1 ? host_steps_of(split.nodes[0]) : nullptr;
    return steps && steps->finish_if_all_hit(split.nodes[0]);
}

} // namespace lh
