// Multiplies a tile with a few inputs on plain AVX2, which multiplies bytes into 16-bit words.
// Products stay in words for as long as they cannot overflow, and get their scale as they are widened.
#pragma once

#include "cpu/kernels/tile.hpp"

namespace lh {
namespace {

template <typename F> constexpr int TILE_MAX_QUANT = F::MAX_QUANT == SIGNED ? SIGNED : F::MAX_QUANT < 16 ? 15 : F::MAX_QUANT < 32 ? 31 : F::MAX_QUANT < 64 ? 63 : 127;

constexpr int steps_in_a_word(int max_quant, int n_steps) { return 2 * n_steps * max_quant * 127 <= INT16_MAX ? n_steps : steps_in_a_word(max_quant, n_steps / 2); }

INLINE Vec in_register(Vec value) {
    in_order(value);
    return value;
}

// Long runs: every input's words are in registers, and the codes pass by.
template <int N, int RUN, typename Quants, typename Done> INLINE void sum_long_run(const Tile & tile, int first, Quants quants, Done done) {
    Vec words[N][TILE_VECTORS];
    unrolled<RUN>([&](const int step) INLINED {
        const Vec codes[TILE_VECTORS] = { in_register(tile.codes[first + step][0]), in_register(tile.codes[first + step][1]) };
        unrolled<N>([&](const int i) INLINED {
            const Vec input = in_register(quants(i, step));
            unrolled<TILE_VECTORS>([&](const int part) INLINED {
                const __m256i products = _mm256_maddubs_epi16(codes[part].v, input.v);
                words[i][part] = in_register({ step ? _mm256_add_epi16(words[i][part].v, products) : products });
            });
        });
    });
    each<N>([&](const int i, const int part) INLINED { done(i, part, words[i][part]); });
}

// Short runs: the codes are in registers, and the inputs pass by.
template <int N, int RUN, bool IS_SIGNED, typename Quants, typename Done> INLINE void sum_short_run(const Tile & tile, int first, Quants quants, Done done) {
    Vec codes[RUN][TILE_VECTORS], magnitudes[TILE_VECTORS];
    each<RUN>([&](const int step, const int part) INLINED { codes[step][part] = in_register(tile.codes[first + step][part]); });
    unrolled<IS_SIGNED * TILE_VECTORS>([&](const int part) INLINED { magnitudes[part] = in_register(tile.magnitudes[first][part]); });
    unrolled<N>([&](const int i) INLINED {
        Vec words[TILE_VECTORS];
        unrolled<RUN>([&](const int step) INLINED {
            const Vec input = in_register(quants(i, step));
            unrolled<TILE_VECTORS>([&](const int part) INLINED {
                const __m256i products = IS_SIGNED ? _mm256_maddubs_epi16(magnitudes[part].v, with_signs(input, codes[step][part]).v) : _mm256_maddubs_epi16(codes[step][part].v, input.v);
                words[part] = in_register({ step ? _mm256_add_epi16(words[part].v, products) : products });
                if (step == RUN - 1) {
                    done(i, part, words[part]);
                }
            });
        });
    });
}

// Formats that agree in the first five share the code. The others are not local constants, which MSVC may
// take for variables inside a lambda.
template <int N, typename Input, int MAX_QUANT, int N_SIDES, bool HAS_BIASES, bool SUPER_BLOCK = Input::WIDTH == TILE_WIDTH, int STEPS = 8 / N_SIDES, int RUN = steps_in_a_word(MAX_QUANT, STEPS)>
void multiply(const Tile & tile, int n_groups, const void * const * packed, int64_t first_input, Floats (*sums)[TILE_VECTORS]) {
    const Input * inputs[N];
    unrolled<N>([&](const int i) INLINED { inputs[i] = static_cast<const Input *>(packed[i]) + first_input; });
    Vec dots[N][TILE_VECTORS] = {};
    for (int group = 0; group < n_groups; ++group) {
        unrolled<STEPS / RUN>([&](const int run) INLINED {
            const auto quants = [&](int i, int step) INLINED {
                return lanes(read<uint32_t>((SUPER_BLOCK ? inputs[i]->q + 4 * STEPS * group : inputs[i][group].q) + 4 * (RUN * run + step)));
            };
            const auto widen_words = [&](int i, int part, Vec words) INLINED {
                const Vec products{ _mm256_madd_epi16(words.v, SUPER_BLOCK ? as_bits(tile.scales[group][part]).v : _mm256_set1_epi16(1)) };
                dots[i][part] = SUPER_BLOCK || run ? dots[i][part] + products : products;
                if (RUN <= 2) {
                    in_order(dots[i][part]);
                } else if (SUPER_BLOCK || run + 1 < STEPS / RUN) {
                    keep_in_memory(dots[i][part]);
                }
            };
            if constexpr (RUN > 2) {
                sum_long_run<N, RUN>(tile, STEPS * group + RUN * run, quants, widen_words);
            } else {
                sum_short_run<N, RUN, MAX_QUANT == SIGNED>(tile, STEPS * group + RUN * run, quants, widen_words);
            }
        });
        if constexpr (!SUPER_BLOCK) {
            each<N>([&](const int i, const int part) INLINED { sums[i][part] = add_group<HAS_BIASES>(sums[i][part], tile, group, part, inputs[i], dots[i][part]); });
        }
    }
    if constexpr (SUPER_BLOCK) {
        Floats values[N][TILE_VECTORS];
        each<N>([&](const int i, const int part) INLINED { values[i][part] = to_floats(dots[i][part]) * tile.super_scales[part]; });
        unrolled<HAS_BIASES * 8 * N_SIDES>([&](const int group) INLINED {
            each<N>([&](const int i, const int part) INLINED {
                values[i][part] = fmadd(values[i][part], tile.biases[group][part], floats(total_of<N_SIDES>(inputs[i], group)));
                in_order(values[i][part]);
            });
        });
        each<N>([&](const int i, const int part) INLINED { sums[i][part] = fmadd(sums[i][part], values[i][part], floats(inputs[i]->scale)); });
    }
}

} // namespace
} // namespace lh
