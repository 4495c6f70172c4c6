// The loop for a few inputs, with AVX-512 and a small grid. Its entries, shortened to 16 bits, are looked up by permutations, 32 at once.
#pragma once

#include "cpu/kernels/grids.hpp"
#include "cpu/kernels/row_loop.hpp"

namespace lh {
namespace {

constexpr int MOST_ENTRIES_IN_REGISTERS = 512, BLOCKS_IN_A_RUN = 16;

// Word i is f(i).
template <typename F> INLINE __m512i by_word(F f) {
    const auto two = [&](int i) INLINED { return int(f(2 * i) | f(2 * i + 1) << 16); };
    return _mm512_set_epi32(two(15), two(14), two(13), two(12), two(11), two(10), two(9), two(8), two(7), two(6), two(5), two(4), two(3), two(2), two(1), two(0));
}

// Of a block's 32 entries from 32 * part.
INLINE __m512i grid_indices(const block_iq2_xxs & block, int) { return _mm512_cvtepu8_epi16(_mm512_maskz_cvtepi64_epi32(ALL_EIGHT, _mm512_loadu_si512(block.qs))); }
INLINE __m512i grid_indices(const block_iq2_xs & block, int) { return _mm512_loadu_si512(block.qs); } // a lookup ignores the signs
INLINE __m512i grid_indices(const block_iq3_xxs & block, int part) { return _mm512_cvtepu8_epi16(load(block.qs + 32 * part).v); }

INLINE __m512i grid_indices(const block_iq3_s & block, int part) {
    const __m512i low = _mm512_cvtepu8_epi16(load(block.qs + 32 * part).v);
    return _mm512_mask_add_epi16(low, read<uint32_t>(block.qh + 4 * part), low, _mm512_set1_epi16(256));
}

template <int N_ENTRIES> INLINE __m512i look_up_words(const uint16_t * table, __m512i indices) {
    if constexpr (N_ENTRIES == 64) {
        return _mm512_permutex2var_epi16(_mm512_load_si512(table), indices, _mm512_load_si512(table + 32));
    } else {
        constexpr int HALF = N_ENTRIES / 2;
        const __mmask32 is_later = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(HALF));
        return _mm512_mask_blend_epi16(is_later, look_up_words<HALF>(table, indices), look_up_words<HALF>(table + HALF, indices));
    }
}

// A short entry has a level for each weight: those of the even weights in its low byte, and the others in its high one.
template <typename F> struct ShortGrid {
    static constexpr int PER_ENTRY = sizeof(*F::grid()), BITS = 16 / PER_ENTRY;

    alignas(64) uint16_t entries[F::N_ENTRIES] = {};
    alignas(64) uint8_t magnitudes[64] = {}; // by level, four times over

    ShortGrid() {
        for (int i = 0; i < F::N_ENTRIES * PER_ENTRY; ++i) {
            const int weight = i % PER_ENTRY, magnitude = uint8_t(F::grid()[i / PER_ENTRY] >> 8 * weight);
            const int level = (magnitude << BITS) / (F::OFFSET + 1);
            entries[i / PER_ENTRY] |= uint16_t(level << (weight % 2 * 8 + weight / 2 * BITS));
            unrolled<4>([&](const int copy) INLINED { magnitudes[16 * copy + level] = uint8_t(magnitude); });
        }
    }
};

// A block whose entries have been looked up.
template <typename F> struct LookedUp {
    using Grid = ShortGrid<F>;

    __m512i entries[8 / Grid::PER_ENTRY];
    Vec signs, scales;
    float scale;

    INLINE void take(const Grid & grid, const typename F::Block & block) {
        const F format{ block };
        unrolled<8 / Grid::PER_ENTRY>([&](const int part) INLINED { entries[part] = look_up_words<F::N_ENTRIES>(grid.entries, grid_indices(block, part)); });
        signs = load(format.sign_bits());
        scales = F::N_SIDES == 2 ? format.scales(0) | format.scales(1) << 16 : format.scales(0);
        scale = first(format.scale());
    }

    template <int N> INLINE void add_to(__m512 * sums, const Grid & grid, const Q8_KActivations * const * inputs, int64_t at) const {
        __m512i dots[N] = {};
        unrolled<4>([&](const int quarter) INLINED {
            const __m512i places = by_word([&](int i) { return (32 * quarter + i) / (Grid::PER_ENTRY / 2) % 32; });
            const __m512i spread = _mm512_maskz_permutexvar_epi16(ALL_WORDS, places, entries[quarter * 2 / Grid::PER_ENTRY]);
            const __m512i shifted = _mm512_srlv_epi16(spread, by_word([](int i) { return i % (Grid::PER_ENTRY / 2) * Grid::BITS; }));
            const __m512i magnitudes = _mm512_shuffle_epi8(_mm512_load_si512(grid.magnitudes), _mm512_and_si512(shifted, _mm512_set1_epi8((1 << Grid::BITS) - 1)));
            const __m512i factors = _mm512_maskz_permutexvar_epi16(ALL_WORDS, by_word([&](int i) { return 4 * quarter + i / 16 * 2 + i / 8 % F::N_SIDES; }), _mm512_castsi256_si512(scales.v));
            const __mmask64 is_negative = read<uint64_t>(reinterpret_cast<const char *>(&signs) + 8 * quarter);
            unrolled<N>([&](const int i) INLINED {
                const __m512i plain = _mm512_loadu_si512(inputs[i][at].q + 64 * quarter);
                dots[i] = _mm512_dpwssd_epi32(dots[i], _mm512_maddubs_epi16(magnitudes, _mm512_mask_sub_epi8(plain, is_negative, _mm512_setzero_si512(), plain)), factors);
            });
        });
        unrolled<N>([&](const int i) INLINED { sums[i] = _mm512_fmadd_ps(_mm512_maskz_cvtepi32_ps(ALL_LANES, dots[i]), _mm512_set1_ps(scale * inputs[i][at].scale), sums[i]); });
    }
};

// It looks a run of blocks up before it multiplies them: as one chain, the steps take too long for a core to overlap.
template <typename F, int N> void dot_rows_in_registers(const Rows & rows, const void * const * packed, float * out) {
    static const ShortGrid<F> grid;
    const Q8_KActivations * inputs[N];
    unrolled<N>([&](const int i) INLINED { inputs[i] = static_cast<const Q8_KActivations *>(packed[i]); });
    const int64_t n_blocks = rows.width / F::WIDTH;
    BlockReader<F> blocks(rows);
    LookedUp<F> run[BLOCKS_IN_A_RUN];
    __m512 sums[N] = {};
    for (int64_t n_left = rows.count * n_blocks, row = 0, at = 0; n_left > 0; n_left -= BLOCKS_IN_A_RUN) {
        const int count = int(n_left < BLOCKS_IN_A_RUN ? n_left : BLOCKS_IN_A_RUN);
        for (int i = 0; i < count; ++i) {
            run[i].take(grid, blocks.next());
        }
        for (int i = 0; i < count; ++i) {
            run[i].template add_to<N>(sums, grid, inputs, at);
            if (++at == n_blocks) {
                unrolled<N>([&](const int k) INLINED {
                    out[k * rows.count + row] = sum(Floats{ _mm512_maskz_extractf32x8_ps(ALL_EIGHT, sums[k], 0) } + Floats{ _mm512_maskz_extractf32x8_ps(ALL_EIGHT, sums[k], 1) });
                    sums[k] = _mm512_setzero_ps();
                });
                at = 0;
                ++row;
            }
        }
    }
}

} // namespace
} // namespace lh
