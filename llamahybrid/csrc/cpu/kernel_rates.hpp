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
    { GGML_TYPE_IQ3_S, { 2.86, 2.45, 0.742 }, { 2.43, 0.613, 0.381 } },
    { GGML_TYPE_IQ3_XXS, { 3.30, 2.28, 0.597 }, { 3.09, 0.715, 0.295 } },
    { GGML_TYPE_IQ2_S, { 2.83, 2.00, 0.465 }, { 3.43, 0.873, 0.291 } },
    { GGML_TYPE_IQ2_XXS, { 2.89, 1.89, 0.441 }, { 2.89, 0.686, 0.253 } },
    { GGML_TYPE_F32, { 17.0, 9.55, 1.78 }, { 16.7, 9.84, 1.90 } },
    { GGML_TYPE_F16, { 14.4, 7.14, 0.993 }, { 15.0, 6.59, 1.12 } },
    { GGML_TYPE_BF16, { 13.6, 4.63, 0.659 }, { 14.0, 4.17, 0.649 } },
    { GGML_TYPE_Q4_1, { 9.24, 3.76, 1.22 }, { 8.84, 2.41, 0.320 } },
    { GGML_TYPE_Q5_0, { 8.73, 3.83, 1.23 }, { 8.71, 2.13, 0.265 } },
    { GGML_TYPE_IQ2_XS, { 2.89, 0.696, 0.0843 }, { 2.77, 0.695, 0.268 } },
    { GGML_TYPE_IQ1_M, { 2.21, 0.489, 0.0575 }, { 2.17, 0.533, 0.200 } },
};

// A type that has no row takes the rates of the last, which is the slowest.
inline double reference_seconds_per_gb(ggml_type type, int n_tokens, bool fused) {
    const KernelRates & row = *std::find_if(std::begin(KERNEL_RATES), std::end(KERNEL_RATES) - 1, [&](const KernelRates & each) { return each.type == type; });
    const BatchRates & gbps = fused ? row.fused : row.stock;
    const double one = 1 / gbps.one, four = 1 / gbps.four, many = 1 / gbps.thirty_two;
    return n_tokens <= 4  ? one + (four - one) * (n_tokens - 1) / 3 :
           n_tokens <= 32 ? four + (many - four) * (n_tokens - 4) / 28 : many * n_tokens / 32;
}

} // namespace lh
