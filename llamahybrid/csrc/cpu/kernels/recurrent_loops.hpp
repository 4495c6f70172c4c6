// Gated DeltaNet's update, and the short convolution before it.
#pragma once

#include "cpu/kernels/float_kernels.hpp"
#include "cpu/kernels/float_math.hpp"

#include <cstring>

namespace lh {
namespace {

// With delta = beta * (v - decay * row.k), the new row is decay * row + delta * k, and its output is
// decay * row.q + delta * k.q. So one pass over four rows gives all their dot products, and a second writes them.
void delta_rule(const DeltaStep & step, int size, int n_rows) {
    const float * q = step.q, * k = step.k;
    Floats overlap = floats(0);
    for (int at = 0; at < size; at += 8) {
        overlap = fmadd(overlap, load_floats(k + at), load_floats(q + at));
    }
    const Floats decay = floats(step.decay);
    const float k_dot_q = sum(overlap), scale = 1 / square_root(float(size));
    for (int first_row = 0; first_row < n_rows; first_row += FLOAT_KERNEL_STEP) {
        float with_k[FLOAT_KERNEL_STEP], with_q[FLOAT_KERNEL_STEP], deltas[FLOAT_KERNEL_STEP];
        for (int row = 0; row < FLOAT_KERNEL_STEP; row += 4) {
            const float * rows = step.state + (first_row + row) * size;
            Floats dots[8] = {};
            for (int at = 0; at < size; at += 8) {
                unrolled<8>([&](const int i) INLINED { dots[i] = fmadd(dots[i], load_floats(rows + i % 4 * size + at), load_floats((i < 4 ? k : q) + at)); });
            }
            float eight[8];
            store(eight, sum_of_each(dots) * decay);
            std::memcpy(with_k + row, eight, 4 * sizeof(float));
            std::memcpy(with_q + row, eight + 4, 4 * sizeof(float));
        }
        for (int row = 0; row < FLOAT_KERNEL_STEP; ++row) {
            deltas[row] = step.beta * (step.v[first_row + row] - with_k[row]);
            with_q[row] = scale * (with_q[row] + deltas[row] * k_dot_q);
        }
        std::memcpy(step.out + first_row, with_q, sizeof(with_q));
        for (int row = 0; row < FLOAT_KERNEL_STEP; row += 4) {
            const float * rows = step.state + (first_row + row) * size;
            float * new_rows = step.new_state + (first_row + row) * size;
            const Floats four[4] = { floats(deltas[row]), floats(deltas[row + 1]), floats(deltas[row + 2]), floats(deltas[row + 3]) };
            for (int at = 0; at < size; at += 8) {
                const Floats key = load_floats(k + at);
                unrolled<4>([&](const int i) INLINED { store(new_rows + i * size + at, fmadd(load_floats(rows + i * size + at) * decay, four[i], key)); });
            }
        }
    }
}

void convolve(const float * in, const float * weights, float * out, int64_t stride, int n_channels, int64_t n_tokens, bool then_silu) {
    alignas(64) float by_tap[CONVOLUTION_TAPS][MAX_CONVOLUTION_CHANNELS + FLOAT_KERNEL_STEP];
    for (int channel = 0; channel < n_channels; ++channel) {
        unrolled<CONVOLUTION_TAPS>([&](const int tap) INLINED { by_tap[tap][channel] = weights[channel * CONVOLUTION_TAPS + tap]; });
    }
    for (int64_t token = 0; token < n_tokens; ++token, in += stride, out += stride) {
        for (int at = 0; at < n_channels; at += 8) {
            Floats value = floats(0);
            unrolled<CONVOLUTION_TAPS>([&](const int tap) INLINED { value = fmadd(value, load_floats(by_tap[tap] + at), load_floats(in + tap * stride + at)); });
            store(out + at, then_silu ? silu(value) : value);
        }
    }
}

} // namespace
} // namespace lh
