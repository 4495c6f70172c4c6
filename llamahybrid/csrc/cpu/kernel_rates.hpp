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
    { GGML_TYPE_Q8_0, { 14.3, 5.72, 0.883 }, { 12.6, 4.46, 0.420 } },
    { GGML_TYPE_Q6_K, { 14.7, 4.44, 1.01 }, { 9.64, 2.98, 0.509 } },
    { GGML_TYPE_Q5_K, { 10.9, 7.15, 0.925 }, { 7.27, 1.99, 0.461 } },
    { GGML_TYPE_Q4_K, { 12.8, 4.78, 0.593 }, { 7.16, 2.69, 0.376 } },
    { GGML_TYPE_Q3_K, { 7.79, 4.01, 0.416 }, { 6.93, 1.35, 0.321 } },
    { GGML_TYPE_Q2_K, { 8.02, 3.63, 0.503 }, { 7.68, 1.89, 0.236 } },
    { GGML_TYPE_Q5_1, { 7.56, 3.65, 0.764 }, { 7.49, 1.56, 0.197 } },
    { GGML_TYPE_Q4_0, { 8.20, 2.31, 0.938 }, { 7.64, 1.58, 0.194 } },
    { GGML_TYPE_Q2_0, { 4.31, 1.29, 0.445 }, { 3.69, 1.01, 0.0847 } },
    { GGML_TYPE_MXFP4, { 8.60, 2.76, 0.732 }, { 7.20, 1.67, 0.188 } },
    { GGML_TYPE_IQ4_NL, { 8.73, 3.55, 0.612 }, { 7.78, 1.67, 0.181 } },
    { GGML_TYPE_IQ4_XS, { 10.5, 4.50, 0.448 }, { 7.25, 1.19, 0.319 } },
    { GGML_TYPE_IQ3_S, { 2.20, 1.60, 0.574 }, { 2.43, 0.443, 0.193 } },
    { GGML_TYPE_IQ3_XXS, { 3.08, 1.52, 0.293 }, { 2.86, 0.451, 0.174 } },
    { GGML_TYPE_IQ2_S, { 2.83, 2.00, 0.465 }, { 3.43, 0.873, 0.291 } },
    { GGML_TYPE_IQ2_XXS, { 2.89, 1.89, 0.441 }, { 2.89, 0.686, 0.253 } },
    { GGML_TYPE_F32, { 16.0, 9.12, 1.47 }, { 16.4, 9.09, 1.29 } },
    { GGML_TYPE_F16, { 13.5, 5.40, 0.823 }, { 12.7, 5.18, 1.05 } },
    { GGML_TYPE_BF16, { 12.7, 4.32, 0.605 }, { 13.3, 3.73, 0.649 } },
    { GGML_TYPE_Q4_1, { 9.24, 3.61, 1.22 }, { 8.84, 2.28, 0.308 } },
    { GGML_TYPE_Q5_0, { 8.73, 3.83, 1.23 }, { 7.98, 2.05, 0.257 } },
    { GGML_TYPE_IQ2_XS, { 2.59, 0.696, 0.0837 }, { 2.68, 0.695, 0.268 } },
    { GGML_TYPE_IQ1_M, { 1.39, 0.353, 0.0478 }, { 1.34, 0.362, 0.200 } },
};

// A type that has no row is priced as the last, which is the slowest.
inline double reference_seconds_per_gb(ggml_type type, int n_tokens, bool fused) {
    const KernelRates & row = *std::find_if(std::begin(KERNEL_RATES), std::end(KERNEL_RATES) - 1, [&](const KernelRates & each) { return each.type == type; });
    const BatchRates & gbps = fused ? row.fused : row.stock;
    const double one = 1 / gbps.one, four = 1 / gbps.four, many = 1 / gbps.thirty_two;
    return n_tokens <= 4  ? one + (four - one) * (n_tokens - 1) / 3 :
           n_tokens <= 32 ? four + (many - four) * (n_tokens - 4) / 28 : many * n_tokens / 32;
}

} // namespace lh
