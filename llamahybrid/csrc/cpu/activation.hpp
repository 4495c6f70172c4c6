#pragma once

#include <cstdint>

namespace lh {

struct Activation {
    enum Kind { SILU, SILU_OF_CLAMPED, CLAMPED_SILU, SWIGLU_OAI, GELU, RELU, SQUARED_RELU };
    Kind kind = SILU;
    float limit = 0;

    // out = f(gate) * up, or f(up) when there is no gate.
    void apply(const float * gate, const float * up, float * out, int64_t n) const;
};

} // namespace lh
