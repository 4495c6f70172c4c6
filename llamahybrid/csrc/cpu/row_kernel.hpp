// Dot products of a run of weight rows with a few input vectors, each row being read once.
#pragma once

#include "ggml.h"

namespace lh {

constexpr int MAX_KERNEL_INPUTS = 4;

struct Rows {
    ggml_type type;
    const char * data;
    size_t stride;
    int64_t count;
    int64_t width;
};

// Inputs are packed (quantised, for quantised weights) once, and used for many rows.
// Kernels with the same `pack` can share packed inputs.
struct RowKernel {
    void (*pack)(const float * input, void * packed, int64_t width);
    // out[i * rows.count + row] for each of up to MAX_KERNEL_INPUTS inputs i
    void (*dot)(const Rows & rows, const void * const * packed, int n_inputs, float * out);
};

struct alignas(64) CacheLine {
    char bytes[64];
};

// Enough for any packing, and a whole number of cache lines.
constexpr size_t packed_size(int64_t width) {
    return GGML_PAD(size_t(width) * sizeof(float), sizeof(CacheLine));
}

// The fastest for this CPU. `dot` is null for a type that ggml cannot multiply.
const RowKernel & row_kernel(ggml_type type);

// ggml's own, on any CPU.
RowKernel ggml_row_kernel(ggml_type type);

// Null members for a type without a tuned kernel. Only to be run where AVX2, FMA and F16C exist.
RowKernel avx2_row_kernel(ggml_type type);

} // namespace lh
