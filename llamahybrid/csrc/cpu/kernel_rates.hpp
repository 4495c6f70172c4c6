// How fast one thread of the reference core multiplies weights of each type, with AVX2. The emulated device
// and the planner scale these rates to their own CPU. benchmarks/host_rates.py measures them, and prints these rows.
#pragma once

#include "ggml.h"

#include <algorithm>
#include <iterator>

namespace lh {

// GB/s of weights that are in no cache, when so many tokens use them.
struct BatchRates {
    double one, four, thirty_two;
};

struct KernelRates {
    ggml_type type;
    BatchRates fused, stock; // our op, and llama.cpp's chain of ops
};

constexpr KernelRates KERNEL_RATES[] = {
    { GGML_TYPE_Q8_0, { 16.2, 6.93, 1.44 }, { 12.6, 4.46, 0.591 } },
    { GGML_TYPE_Q6_K, { 14.7, 8.48, 1.47 }, { 11.7, 3.45, 0.787 } },
    { GGML_TYPE_Q5_K, { 14.2, 7.22, 1.30 }, { 9.98, 2.31, 0.764 } },
    { GGML_TYPE_Q4_K, { 13.1, 6.40, 0.963 }, { 9.40, 2.69, 0.602 } },
    { GGML_TYPE_Q3_K, { 7.79, 4.01, 0.769 }, { 6.93, 1.81, 0.394 } },
    { GGML_TYPE_Q2_K, { 8.02, 3.63, 0.503 }, { 7.68, 1.89, 0.236 } },
    { GGML_TYPE_Q5_1, { 7.56, 3.65, 1.29 }, { 8.48, 2.11, 0.276 } },
    { GGML_TYPE_Q4_0, { 9.40, 3.53, 0.950 }, { 7.69, 2.03, 0.241 } },
    { GGML_TYPE_Q2_0, { 4.46, 1.50, 0.445 }, { 4.02, 1.01, 0.111 } },
    { GGML_TYPE_MXFP4, { 8.87, 3.25, 0.952 }, { 7.47, 1.86, 0.229 } },
    { GGML_TYPE_IQ4_NL, { 8.73, 3.55, 0.649 }, { 7.78, 1.73, 0.232 } },
    { GGML_TYPE_IQ4_XS, { 10.5, 4.50, 0.608 }, { 7.25, 1.59, 0.389 } },
    { GGML_TYPE_IQ3_S, { 3.93, 2.55, 0.737 }, { 2.22, 0.513, 0.390 } },
    { GGML_TYPE_IQ3_XXS, { 3.83, 2.41, 0.541 }, { 2.93, 0.754, 0.306 } },
    { GGML_TYPE_IQ2_S, { 3.86, 2.42, 0.514 }, { 2.82, 0.778, 0.254 } },
    { GGML_TYPE_IQ2_XS, { 3.39, 2.11, 0.396 }, { 2.20, 0.525, 0.251 } },
    { GGML_TYPE_IQ2_XXS, { 3.79, 2.04, 0.435 }, { 2.56, 0.640, 0.241 } },
    { GGML_TYPE_IQ1_M, { 2.59, 1.52, 0.358 }, { 2.00, 0.496, 0.155 } },
    { GGML_TYPE_IQ1_S, { 2.40, 1.49, 0.365 }, { 2.02, 0.536, 0.154 } },
    { GGML_TYPE_F32, { 17.0, 9.55, 1.78 }, { 16.7, 9.84, 1.90 } },
    { GGML_TYPE_F16, { 14.4, 7.14, 0.993 }, { 15.0, 6.59, 1.12 } },
    { GGML_TYPE_BF16, { 13.6, 4.63, 0.659 }, { 14.0, 4.17, 0.649 } },
    { GGML_TYPE_Q4_1, { 9.24, 3.76, 1.22 }, { 8.84, 2.41, 0.320 } },
    { GGML_TYPE_Q5_0, { 8.73, 3.83, 1.23 }, { 8.71, 2.13, 0.265 } },
    { GGML_TYPE_COUNT, { 2.21, 0.489, 0.0575 }, { 2.21, 0.489, 0.0575 } },
};

// A type that has no row takes the last, which is the slowest of ggml's dot products, run for each token in turn.
inline double reference_seconds_per_gb(ggml_type type, int n_tokens, bool fused) {
    const KernelRates & row = *std::find_if(std::begin(KERNEL_RATES), std::end(KERNEL_RATES) - 1, [&](const KernelRates & each) { return each.type == type; });
    const BatchRates & gbps = fused ? row.fused : row.stock;
    const double one = 1 / gbps.one, four = 1 / gbps.four, many = 1 / gbps.thirty_two;
    return n_tokens <= 4  ? one + (four - one) * (n_tokens - 1) / 3 :
           n_tokens <= 32 ? four + (many - four) * (n_tokens - 4) / 28 : many * n_tokens / 32;
}

} // namespace lh
