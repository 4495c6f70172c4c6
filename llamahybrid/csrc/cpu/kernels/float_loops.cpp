// Compiled once for each instruction set, as kernels.cpp is.
#include "cpu/kernels/attention_loops.hpp"
#include "cpu/kernels/recurrent_loops.hpp"

namespace lh {

namespace {

void gated_silu(const float * gate, const float * up, float * out, int64_t n) {
    for (int64_t at = 0; at < n; at += 8) {
        store(out + at, silu(load_floats(gate + at)) * load_floats(up + at));
    }
}

} // namespace

const FloatKernels * LH_FLOAT_KERNELS() {
    static constexpr FloatKernels KERNELS = { attend_few, attend_many, to_tile, from_tile, add_mask, delta_rule, convolve, gated_silu };
    return &KERNELS;
}

} // namespace lh
