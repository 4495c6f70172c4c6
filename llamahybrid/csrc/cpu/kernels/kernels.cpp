// Compiled once for each instruction set, so it must not instantiate anything that other files could link to.
#include "cpu/kernels/row_loop.hpp"
#include "cpu/kernels/tile_loop.hpp"
#include "cpu/kernels/unpackers.hpp"

namespace lh {

namespace {

constexpr int ROW_INPUTS = 4;

template <typename F> void dot(const Rows & rows, const void * const * packed, int n_inputs, float * out) {
    if (n_inputs >= F::MIN_INPUTS_FOR_TILES) {
        return dot_tiles<F>(rows, packed, n_inputs, out);
    }
    for (; n_inputs > 0; n_inputs -= ROW_INPUTS, packed += ROW_INPUTS, out += ROW_INPUTS * rows.count) {
        switch (n_inputs) {
            case 1:  return dot_rows<F, 1>(rows, packed, out);
            case 2:  return dot_rows<F, 2>(rows, packed, out);
            case 3:  return dot_rows<F, 3>(rows, packed, out);
            default: dot_rows<F, ROW_INPUTS>(rows, packed, out);
        }
    }
}

template <typename F> RowKernel kernel() {
    return { pack<typename F::Input>, dot<F> };
}

} // namespace

RowKernel LH_KERNELS(ggml_type type) {
    switch (type) {
        case GGML_TYPE_Q2_0:    return kernel<Q2_0>();
        case GGML_TYPE_Q4_0:    return kernel<Nibbles<block_q4_0, 4, false>>();
        case GGML_TYPE_Q4_1:    return kernel<Nibbles<block_q4_1, 4, true>>();
        case GGML_TYPE_Q5_0:    return kernel<Nibbles<block_q5_0, 5, false>>();
        case GGML_TYPE_Q5_1:    return kernel<Nibbles<block_q5_1, 5, true>>();
        case GGML_TYPE_Q8_0:    return kernel<Q8_0>();
        case GGML_TYPE_MXFP4:   return kernel<MXFP4>();
        case GGML_TYPE_Q2_K:    return kernel<Q2_K>();
        case GGML_TYPE_Q3_K:    return kernel<Q3_K>();
        case GGML_TYPE_Q4_K:    return kernel<KNibbles<block_q4_K, 4>>();
        case GGML_TYPE_Q5_K:    return kernel<KNibbles<block_q5_K, 5>>();
        case GGML_TYPE_Q6_K:    return kernel<Q6_K>();
        case GGML_TYPE_IQ2_XXS: return kernel<IQ2_XXS>();
        case GGML_TYPE_IQ2_S:   return kernel<IQ2_S>();
        case GGML_TYPE_IQ3_XXS: return kernel<IQ3_XXS>();
        case GGML_TYPE_IQ3_S:   return kernel<IQ3_S>();
        case GGML_TYPE_IQ4_NL:  return kernel<IQ4_NL>();
        case GGML_TYPE_IQ4_XS:  return kernel<IQ4_XS>();
        default:                return {};
    }
}

} // namespace lh
