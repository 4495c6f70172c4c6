// Compiled once for each instruction set, so it must not instantiate anything that other files could link to.
#include "cpu/kernels/grids.hpp"
#include "cpu/kernels/interleaved_loop.hpp"
#include "cpu/kernels/row_loop.hpp"
#include "cpu/kernels/tile_loop.hpp"
#include "cpu/kernels/unpackers.hpp"
#ifdef LH_AVX512
#include "cpu/kernels/grids_in_registers.hpp"
#endif

namespace lh {

namespace {

constexpr int ROW_INPUTS = 4;
constexpr int MIN_INTERLEAVED_INPUTS_FOR_TILES = HAS_DOT_PRODUCTS ? 5 : 9;

template <typename F, bool INTERLEAVED, int N> void dot_few(const Rows & rows, const void * const * packed, float * out) {
    if constexpr (INTERLEAVED) {
        dot_interleaved_rows<F, N>(rows, packed, out);
    } else if constexpr (F::N_ENTRIES == 0) {
        dot_rows<F, N>(rows, packed, out);
#ifdef LH_AVX512
    } else if constexpr (F::N_ENTRIES <= MOST_ENTRIES_IN_REGISTERS) {
        dot_rows_in_registers<F, N>(rows, packed, out);
#endif
    } else {
        dot_grid_rows<F, N>(rows, packed, out);
    }
}

template <typename F, bool INTERLEAVED = false> void dot(const Rows & rows, const void * const * packed, int n_inputs, float * out) {
    if constexpr (INTERLEAVED) {
        if (n_inputs >= MIN_INTERLEAVED_INPUTS_FOR_TILES) {
            return dot_tiles<F, unpack_interleaved<F>>(rows, packed, n_inputs, out);
        }
    } else if (n_inputs >= F::MIN_INPUTS_FOR_TILES) {
        return dot_tiles<F>(rows, packed, n_inputs, out);
    }
    for (; n_inputs > 0; n_inputs -= ROW_INPUTS, packed += ROW_INPUTS, out += ROW_INPUTS * rows.count) {
        switch (n_inputs) {
            case 1:  return dot_few<F, INTERLEAVED, 1>(rows, packed, out);
            case 2:  return dot_few<F, INTERLEAVED, 2>(rows, packed, out);
            case 3:  return dot_few<F, INTERLEAVED, 3>(rows, packed, out);
            default: dot_few<F, INTERLEAVED, ROW_INPUTS>(rows, packed, out);
        }
    }
}

template <typename F> RowKernel kernel() {
    return { pack<typename F::Input>, dot<F> };
}

template <typename F> RowKernel interleaving_kernel() {
    return { pack<typename F::Input>, dot<F>, interleave<F>, dot<F, true> };
}

} // namespace

RowKernel LH_KERNELS(ggml_type type) {
    switch (type) {
        case GGML_TYPE_Q2_0:    return kernel<Q2_0>();
        case GGML_TYPE_Q4_0:    return kernel<Nibbles<block_q4_0, 4, false>>();
        case GGML_TYPE_Q4_1:    return kernel<Nibbles<block_q4_1, 4, true>>();
        case GGML_TYPE_Q5_0:    return kernel<Nibbles<block_q5_0, 5, false>>();
        case GGML_TYPE_Q5_1:    return kernel<Nibbles<block_q5_1, 5, true>>();
        case GGML_TYPE_Q8_0:    return interleaving_kernel<Q8_0>();
        case GGML_TYPE_MXFP4:   return kernel<MXFP4>();
        case GGML_TYPE_Q2_K:    return kernel<Q2_K>();
        case GGML_TYPE_Q3_K:    return kernel<Q3_K>();
        case GGML_TYPE_Q4_K:    return kernel<KNibbles<block_q4_K, 4>>();
        case GGML_TYPE_Q5_K:    return kernel<KNibbles<block_q5_K, 5>>();
        case GGML_TYPE_Q6_K:    return interleaving_kernel<Q6_K>();
        case GGML_TYPE_IQ1_S:   return kernel<IQ1_S>();
        case GGML_TYPE_IQ1_M:   return kernel<IQ1_M>();
        case GGML_TYPE_IQ2_XXS: return kernel<IQ2_XXS>();
        case GGML_TYPE_IQ2_XS:  return kernel<IQ2_XS>();
        case GGML_TYPE_IQ2_S:   return kernel<IQ2_S>();
        case GGML_TYPE_IQ3_XXS: return kernel<IQ3_XXS>();
        case GGML_TYPE_IQ3_S:   return kernel<IQ3_S>();
        case GGML_TYPE_IQ4_NL:  return kernel<IQ4_NL>();
        case GGML_TYPE_IQ4_XS:  return kernel<IQ4_XS>();
        default:                return {};
    }
}

} // namespace lh
