// Multiplies a tile with a few inputs, with AVX-512, whose one vector holds all of a tile's rows.
#pragma once

#include "cpu/kernels/tile.hpp"

namespace lh {
namespace {

static_assert(sizeof(Vec) * TILE_VECTORS == sizeof(__m512i));

template <typename F> constexpr int TILE_MAX_QUANT = 255;

INLINE __m512 all_rows(const Floats * parts) { return _mm512_loadu_ps(parts); }
INLINE __m512 in_all_rows(float value) { return _mm512_set1_ps(value); }

// The parameters are those of tile_dots.hpp.
template <int N, typename Input, int MAX_QUANT, int N_SIDES, bool HAS_BIASES, bool SUPER_BLOCK = Input::WIDTH == TILE_WIDTH, int STEPS = 8 / N_SIDES>
void multiply(const Tile & tile, int n_groups, const void * const * packed, int64_t first_input, Floats (*sums)[TILE_VECTORS]) {
    const Input * inputs[N];
    unrolled<N>([&](const int i) INLINED { inputs[i] = static_cast<const Input *>(packed[i]) + first_input; });
    __m512 values[N] = {};
    for (int group = 0; group < n_groups; ++group) {
        __m512i dots[N] = {};
        unrolled<STEPS>([&](const int step) INLINED {
            const __m512i codes = _mm512_load_si512(tile.codes[STEPS * group + step]);
            unrolled<N>([&](const int i) INLINED {
                const int8_t * q = (SUPER_BLOCK ? inputs[i]->q + 4 * STEPS * group : inputs[i][group].q) + 4 * step;
                dots[i] = _mm512_dpbusd_epi32(dots[i], codes, _mm512_set1_epi32(read<int32_t>(q)));
            });
        });
        const __m512 scales = all_rows(tile.scales[group]), biases = HAS_BIASES ? all_rows(tile.biases[group]) : scales;
        unrolled<N>([&](const int i) INLINED {
            const __m512 products = _mm512_maskz_cvtepi32_ps(ALL_LANES, dots[i]);
            if constexpr (SUPER_BLOCK) {
                values[i] = HAS_BIASES ? _mm512_fmadd_ps(biases, in_all_rows(total_of<N_SIDES>(inputs[i], group)), values[i]) : values[i];
                values[i] = _mm512_fmadd_ps(scales, products, values[i]);
            } else {
                const __m512 scaled = _mm512_mul_ps(scales, products);
                values[i] = _mm512_fmadd_ps(HAS_BIASES ? _mm512_fmadd_ps(biases, in_all_rows(inputs[i][group].total), scaled) : scaled, in_all_rows(inputs[i][group].scale), values[i]);
            }
        });
    }
    unrolled<N>([&](const int i) INLINED { _mm512_storeu_ps(sums[i], _mm512_fmadd_ps(values[i], in_all_rows(SUPER_BLOCK ? inputs[i]->scale : 1), all_rows(sums[i]))); });
}

} // namespace
} // namespace lh
