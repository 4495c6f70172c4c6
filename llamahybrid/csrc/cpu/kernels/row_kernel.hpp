// Dot products of a run of weight rows with some input vectors, each row being read once.
#pragma once

#include "cpu/kernels/float_kernels.hpp"
#include "ggml.h"

namespace lh {

constexpr int MAX_KERNEL_INPUTS = 64, INTERLEAVED_ROWS = 8;

struct Rows {
    ggml_type type;
    const char * data;
    size_t stride;
    int64_t count;
    int64_t width;
    const char * next = nullptr; // rows that the caller multiplies next, whose start is prefetched
};

// Inputs are packed (quantised, for quantised weights) once, and used for many rows.
// Kernels with the same `pack` can share packed inputs.
struct RowKernel {
    void (*pack)(const float * input, void * packed, int64_t width);
    // out[i * rows.count + row] for each of up to MAX_KERNEL_INPUTS inputs i
    void (*dot)(const Rows & rows, const void * const * packed, int n_inputs, float * out);
    // Only for some types, and for a multiple of INTERLEAVED_ROWS: a layout of the same size that is faster for a few inputs.
    // It is the same for every instruction set.
    void (*interleave)(const Rows & rows, char * out) = nullptr;
    decltype(dot) dot_interleaved = nullptr;
};

struct alignas(64) CacheLine {
    char bytes[64];
};

// Enough for any packing, and an odd number of cache lines, so that inputs fall in different sets of the cache.
constexpr size_t packed_size(int64_t width) {
    return GGML_PAD(size_t(width) * sizeof(float), sizeof(CacheLine)) | sizeof(CacheLine);
}

struct InstructionSet {
    const char * name;
    RowKernel (*own)(ggml_type type); // null members for a type that we have no kernel for
    const FloatKernels * floats;      // null for llama.cpp's own path
};

} // namespace lh
