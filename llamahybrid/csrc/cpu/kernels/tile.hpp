// A tile of rows, unpacked with a row in each lane.
#pragma once

#include "cpu/kernels/format.hpp"

namespace lh {
namespace {

constexpr int TILE_VECTORS = 2, TILE_ROWS = 8 * TILE_VECTORS, TILE_WIDTH = 256, TILE_INPUTS = 4;

// Each vector is of eight rows.
struct alignas(64) Tile {
    Vec codes[TILE_WIDTH / 4][TILE_VECTORS]; // four of each row
    Floats scales[TILE_WIDTH / 16][TILE_VECTORS], biases[TILE_WIDTH / 16][TILE_VECTORS]; // by group
    // Only without a dot product instruction. A super-block's `scales` are then whole numbers, in both words of a lane.
    Floats super_scales[TILE_VECTORS];
    Vec magnitudes[TILE_WIDTH / 4][TILE_VECTORS]; // of signed codes
};

// Shifting signed codes up is cheaper than handing their signs to every input.
template <typename F> constexpr bool SHIFTED = F::MAX_QUANT == SIGNED && TAKES_FULL_UNSIGNED_BYTES;
template <typename F> constexpr bool BIASED = HAS_BIAS<F> || SHIFTED<F>;

template <typename F> constexpr int PER_BLOCK = F::WIDTH / 32; // vectors of codes

template <typename F> INLINE void put_step(Vec codes, int step, int part, Tile & tile) {
    tile.codes[step][part] = codes ^ bytes(SHIFTED<F> ? 0x80 : 0);
    if constexpr (F::MAX_QUANT == SIGNED && !HAS_DOT_PRODUCTS) {
        tile.magnitudes[step][part] = with_signs(codes, codes);
    }
}

// The low word of each lane, in both of its words.
INLINE Vec in_both_words(Vec values) { return look_up(values, by_lane([](int i) { return 0x01000100 + i % 4 * 0x04040404; })); }

// Vector v of eight rows.
template <typename F> INLINE void put_codes(Vec * columns, int v, int part, Tile & tile) {
    transpose(columns);
    unrolled<8>([&](const int i) INLINED { put_step<F>(columns[i], F::PAIRED ? 8 * paired_group(v, i / 4) + v % 2 * 4 + i % 4 : 8 * v + i, part, tile); });
}

template <typename F> void unpack_blocks(const char * const * rows, int64_t first_block, int n_blocks, int part, Tile & tile) {
    for (int at = 0; at < n_blocks; ++at) {
        const auto format = [&](int row) INLINED { return F{ reinterpret_cast<const typename F::Block *>(rows[row])[first_block + at] }; };
        const Floats scales = lane_of_each([&](int row) INLINED { return format(row).scale(); });
        Floats biases = scales * floats(SHIFTED<F> ? -128 : -F::OFFSET);
        if constexpr (F::HAS_MINIMUM) {
            biases = lane_of_each([&](int row) INLINED { return format(row).minimums(0); });
        }
        unrolled<PER_BLOCK<F>>([&](const int v) INLINED {
            tile.scales[at * PER_BLOCK<F> + v][part] = scales;
            if constexpr (BIASED<F>) {
                tile.biases[at * PER_BLOCK<F> + v][part] = biases;
            }
            Vec columns[8];
            unrolled<8>([&](const int row) INLINED { columns[row] = format(row).codes(v); });
            put_codes<F>(columns, at * PER_BLOCK<F> + v, part, tile);
        });
    }
}

template <typename F> void unpack_super_block(const char * const * rows, int64_t block, int part, Tile & tile) {
    Vec codes[8][8], scales[F::N_SIDES][8], biases[F::N_SIDES][8]; // by vector or side, then by row
    for (int row = 0; row < 8; ++row) {
        const F format{ reinterpret_cast<const typename F::Block *>(rows[row])[block] };
        unrolled<F::N_SIDES>([&](const int side) INLINED {
            scales[side][row] = HAS_DOT_PRODUCTS ? as_bits(scale_of(format, side)) : in_both_words(format.scales(side));
            biases[side][row] = as_bits(bias_of<F, SHIFTED<F> ? 128 : F::OFFSET>(format, side));
        });
        reinterpret_cast<float *>(&tile.super_scales[part])[row] = first(format.scale());
        unrolled<8>([&](const int v) INLINED { codes[v][row] = format.codes(v); });
    }
    unrolled<8>([&](const int v) INLINED { put_codes<F>(codes[v], v, part, tile); });
    const auto put = [&](Vec * by_row, int side, Floats (*by_group)[TILE_VECTORS]) INLINED {
        transpose(by_row);
        unrolled<8>([&](const int v) INLINED { by_group[F::N_SIDES * v + side][part] = as_floats(by_row[v]); });
    };
    unrolled<F::N_SIDES>([&](const int side) INLINED {
        put(scales[side], side, tile.scales);
        if constexpr (BIASED<F>) {
            put(biases[side], side, tile.biases);
        }
    });
}

// Some columns of the eight rows that begin at `rows`.
template <typename F> void unpack_rows(const char * const * rows, int64_t column, int width, int part, Tile & tile) {
    if constexpr (F::SUPER_BLOCK) {
        unpack_super_block<F>(rows, column / F::WIDTH, part, tile);
    } else {
        unpack_blocks<F>(rows, column / F::WIDTH, width / F::WIDTH, part, tile);
    }
}

// For each of N inputs, and each vector of rows.
template <int N, typename Body> INLINE void each(const Body & body) {
    unrolled<N * TILE_VECTORS>([&](const int k) INLINED { body(k / TILE_VECTORS, k % TILE_VECTORS); });
}

template <int N_SIDES> INLINE float total_of(const Q8_KActivations * input, int group) {
    return N_SIDES == 2 ? input->side_totals[group % 2][group / 2] : input->totals[group];
}

// Adds a block's products to `sum`.
template <bool HAS_BIASES> INLINE Floats add_group(Floats sum, const Tile & tile, int group, int part, const Q8_0Activations * input, Vec dots) {
    const Floats scaled = tile.scales[group][part] * to_floats(dots);
    return fmadd(sum, HAS_BIASES ? fmadd(scaled, tile.biases[group][part], floats(input[group].total)) : scaled, floats(input[group].scale));
}

} // namespace
} // namespace lh
