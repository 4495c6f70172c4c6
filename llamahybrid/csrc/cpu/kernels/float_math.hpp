#pragma once

#ifdef LH_NEON
#include "cpu/kernels/vectors_neon.hpp"
#else
#include "cpu/kernels/vectors_x86.hpp"
#endif

namespace lh {
namespace {

INLINE Floats load_floats(const float * at) { return as_floats(load(at)); }
INLINE void store(float * at, Floats a) { store(static_cast<void *>(at), as_bits(a)); }

// For x up to 88. It is exactly 0 below -88, and its relative error is about 2e-7.
INLINE Floats exponential(Floats x) {
    const Floats rounder = floats(12582912.0f + 127); // adding it leaves a whole number, with a float's bias, in the low bits
    x = maximum(floats(-88), x);
    const Floats biased = fmadd(rounder, x, floats(1.44269504f)), power = biased - rounder;
    const Floats rest = fmadd(fmadd(x, power, floats(-0.693359375f)), power, floats(2.12194440e-4f));
    Floats series = fmadd(floats(1.0f / 120), rest, floats(1.0f / 720));
    series = fmadd(floats(1.0f / 6), rest, fmadd(floats(1.0f / 24), rest, series));
    series = fmadd(floats(1), rest, fmadd(floats(1), rest, fmadd(floats(0.5f), rest, series)));
    return series * as_floats(as_bits(biased) << 23);
}

INLINE Floats silu(Floats x) { return x / (floats(1) + exponential(floats(0) - maximum(floats(-88), x))); }

} // namespace
} // namespace lh
