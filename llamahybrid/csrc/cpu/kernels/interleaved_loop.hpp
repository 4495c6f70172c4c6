// Multiplies interleaved rows: straight from memory for a few inputs, and through a tile for many.
#pragma once

#include "cpu/kernels/interleaved.hpp"
#include "cpu/kernels/row_loop.hpp"
#include "cpu/kernels/tile.hpp"

namespace lh {
namespace {

INLINE Vec in_every_row(const int8_t * quants, int step) { return lanes(read<uint32_t>(quants + 4 * step)); }

template <int N> INLINE void add_rows(const Interleaved<Q8_0> & block, const char * ahead, const Q8_0Activations * const * inputs, int64_t at, Floats * sums) {
    prefetch_lines<sizeof(block)>(ahead);
    Vec dots[N] = {};
    unrolled<8>([&](const int step) INLINED {
        const Vec codes = block.codes(0, step) ^ bytes(SHIFTED<Q8_0> ? 0x80 : 0);
        unrolled<N>([&](const int i) INLINED {
            dots[i] = add_dots<SHIFTED<Q8_0> ? 255 : SIGNED>(dots[i], codes, in_every_row(inputs[i][at].q, step));
            in_order(dots[i]);
        });
    });
    const Floats scales = load_halves_as_floats(block.d);
    unrolled<N>([&](const int i) INLINED {
        const Floats plain = SHIFTED<Q8_0> ? fmadd(to_floats(dots[i]), floats(-128), floats(inputs[i][at].total)) : to_floats(dots[i]);
        sums[i] = fmadd(sums[i], plain, scales * floats(inputs[i][at].scale));
    });
}

template <int N> INLINE void add_rows(const Interleaved<Q6_K> & block, const char * ahead, const Q8_KActivations * const * inputs, int64_t at, Floats * sums) {
    Floats values[N] = {};
    for (int group = 0; group < 16; ++group) {
        prefetch_lines<sizeof(block) / 16>(ahead + sizeof(block) / 16 * group);
        const Vec codes[4] = { block.codes(group, 0), block.codes(group, 1), block.codes(group, 2), block.codes(group, 3) };
        const Floats scales = to_floats(block.scales(group));
        unrolled<N>([&](const int i) INLINED {
            const int8_t * quants = inputs[i][at].q + 16 * group;
            Vec dots = lanes(0);
            unrolled<2>([&](const int k) INLINED {
                dots = add_dots<Q6_K::MAX_QUANT>(dots, codes[2 * k], in_every_row(quants, 2 * k), codes[2 * k + 1], in_every_row(quants, 2 * k + 1));
            });
            values[i] = fmadd(values[i], scales, fmadd(to_floats(dots), floats(-Q6_K::OFFSET), floats(total_of<2>(inputs[i] + at, group))));
        });
    }
    const Floats scales = load_halves_as_floats(block.d);
    unrolled<N>([&](const int i) INLINED { sums[i] = fmadd(sums[i], values[i], scales * floats(inputs[i][at].scale)); });
}

template <typename F, int N> void dot_interleaved_rows(const Rows & rows, const void * const * packed, float * out) {
    const typename F::Input * inputs[N];
    unrolled<N>([&](const int i) INLINED { inputs[i] = static_cast<const typename F::Input *>(packed[i]); });
    prefetch_start(rows);
    size_t offset = 0;
    for (int64_t row = 0; row < rows.count; row += 8) {
        Floats sums[N] = {};
        for (int64_t at = 0; at < rows.width / F::WIDTH; ++at, offset += sizeof(Interleaved<F>)) {
            add_rows<N>(*reinterpret_cast<const Interleaved<F> *>(rows.data + offset), ahead_of(rows, offset), inputs, at, sums);
        }
        unrolled<N>([&](const int i) INLINED { store(out + i * rows.count + row, as_bits(sums[i])); });
    }
}

// As unpack_rows.
template <typename F> void unpack_interleaved(const char * const * rows, int64_t column, int width, int part, Tile & tile) {
    const auto * blocks = reinterpret_cast<const Interleaved<F> *>(rows[0]) + column / F::WIDTH;
    for (int group = 0; group < width / 32 * F::N_SIDES; ++group) {
        const Interleaved<F> & block = blocks[F::SUPER_BLOCK ? 0 : group];
        Floats scales = load_halves_as_floats(block.d);
        if constexpr (F::SUPER_BLOCK) {
            tile.super_scales[part] = scales;
            scales = to_floats(block.scales(group)) * scales;
            tile.scales[group][part] = HAS_DOT_PRODUCTS ? scales : as_floats(in_both_words(block.scales(group)));
        } else {
            tile.scales[group][part] = scales;
        }
        if constexpr (BIASED<F>) {
            tile.biases[group][part] = scales * floats(SHIFTED<F> ? -128 : -F::OFFSET);
        }
        unrolled<8 / F::N_SIDES>([&](const int step) INLINED { put_step<F>(block.codes(group, step), 8 / F::N_SIDES * group + step, part, tile); });
    }
}

} // namespace
} // namespace lh
