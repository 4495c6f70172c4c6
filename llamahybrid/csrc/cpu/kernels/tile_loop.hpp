// For many inputs: a tile of rows is unpacked once, with a row in each lane, and stays in the L1 cache for all of them.
#pragma once

#include "cpu/kernels/row_kernel.hpp"
#include "cpu/kernels/format.hpp"

namespace lh {
namespace {

constexpr int TILE_VECTORS = 2, TILE_ROWS = 8 * TILE_VECTORS, TILE_WIDTH = 256, TILE_INPUTS = 4;

// Each vector is of eight rows.
struct Tile {
    Vec codes[TILE_WIDTH / 4][TILE_VECTORS]; // four of each row
    Floats scales[TILE_WIDTH / 16][TILE_VECTORS], biases[TILE_WIDTH / 16][TILE_VECTORS]; // by group
};

// Shifting signed codes up is cheaper than handing their signs to every input.
template <typename F> constexpr bool SHIFTED = F::MAX_QUANT == SIGNED && TAKES_FULL_UNSIGNED_BYTES;

template <typename F> constexpr int PER_BLOCK = F::WIDTH / 32; // vectors of codes

template <typename F> void unpack(const char * const * rows, int64_t first_block, int n_blocks, int part, Tile & tile) {
    Vec codes[8][8], scales[F::N_SIDES][8], biases[F::N_SIDES][8]; // by vector or side, then by row
    for (int row = 0; row < 8; ++row) {
        for (int at = 0; at < n_blocks; ++at) {
            const F format{ reinterpret_cast<const typename F::Block *>(rows[row])[first_block + at] };
            unrolled<F::N_SIDES>([&](const int side) INLINED {
                const Floats scale = scale_of(format, side), bias = bias_of<F, SHIFTED<F> ? 128 : F::OFFSET>(format, side);
                if constexpr (F::SUPER_BLOCK) {
                    scales[side][row] = as_bits(scale);
                    biases[side][row] = as_bits(bias);
                } else {
                    unrolled<PER_BLOCK<F>>([&](const int v) INLINED {
                        reinterpret_cast<float *>(&tile.scales[at * PER_BLOCK<F> + v][part])[row] = first(scale);
                        reinterpret_cast<float *>(&tile.biases[at * PER_BLOCK<F> + v][part])[row] = first(bias);
                    });
                }
            });
            unrolled<PER_BLOCK<F>>([&](const int v) INLINED { codes[at * PER_BLOCK<F> + v][row] = format.codes(v) ^ bytes(SHIFTED<F> ? 0x80 : 0); });
        }
    }
    for (int v = 0; v < n_blocks * PER_BLOCK<F>; ++v) {
        Vec columns[8];
        unrolled<8>([&](const int row) INLINED { columns[row] = codes[v][row]; });
        transpose(columns);
        unrolled<8>([&](const int i) INLINED { tile.codes[F::PAIRED ? 8 * paired_group(v, i / 4) + v % 2 * 4 + i % 4 : 8 * v + i][part] = columns[i]; });
    }
    for (int side = 0; F::SUPER_BLOCK && side < F::N_SIDES; ++side) {
        transpose(scales[side]);
        transpose(biases[side]);
        unrolled<8>([&](const int v) INLINED {
            tile.scales[F::N_SIDES * v + side][part] = as_floats(scales[side][v]);
            tile.biases[F::N_SIDES * v + side][part] = as_floats(biases[side][v]);
        });
    }
}

// For each input, and each vector of rows.
template <typename Body> INLINE void each(const Body & body) {
    unrolled<TILE_INPUTS * TILE_VECTORS>([&](const int k) INLINED { body(k / TILE_VECTORS, k % TILE_VECTORS); });
}

template <int N_SIDES, bool BIASED> INLINE Floats add_group(Floats value, const Tile & tile, int group, int part, const Q8_KActivations * input, Vec dots) {
    const float total = N_SIDES == 2 ? input->side_totals[group % 2][group / 2] : input->totals[group];
    return fmadd(BIASED ? fmadd(value, tile.biases[group][part], floats(total)) : value, tile.scales[group][part], to_floats(dots));
}

template <int N_SIDES, bool BIASED> INLINE Floats add_group(Floats value, const Tile & tile, int group, int part, const Q8_0Activations * input, Vec dots) {
    const Floats scaled = tile.scales[group][part] * to_floats(dots);
    return fmadd(value, BIASED ? fmadd(scaled, tile.biases[group][part], floats(input[group].total)) : scaled, floats(input[group].scale));
}

// Formats that agree in the first four share the code. The others are not local constants, which MSVC may
// take for variables inside a lambda.
template <typename Input, int MAX_QUANT, int N_SIDES, bool BIASED, bool SUPER_BLOCK = Input::WIDTH == TILE_WIDTH, int STEPS = 8 / N_SIDES, int N_DOTS = BEST_N_DOTS<MAX_QUANT>>
void multiply(const Tile & tile, int n_groups, const void * const * packed, int64_t first_input, Floats (*sums)[TILE_VECTORS]) {
    const Input * inputs[TILE_INPUTS];
    unrolled<TILE_INPUTS>([&](const int i) INLINED { inputs[i] = static_cast<const Input *>(packed[i]) + first_input; });
    Floats values[TILE_INPUTS][TILE_VECTORS] = {};
    for (int group = 0; group < n_groups; ++group) {
        Vec dots[TILE_INPUTS][TILE_VECTORS] = {};
        unrolled<STEPS / N_DOTS>([&](const int round) INLINED {
            each([&](const int i, const int part) INLINED {
                const int8_t * q = (SUPER_BLOCK ? inputs[i]->q + 4 * STEPS * group : inputs[i][group].q) + 4 * N_DOTS * round;
                dots[i][part] = add_dots<MAX_QUANT, N_DOTS>(dots[i][part], [&](int k) { return tile.codes[STEPS * group + N_DOTS * round + k][part]; },
                                                        [&](int k) { return lanes(read<uint32_t>(q + 4 * k)); });
                in_order(dots[i][part]);
            });
        });
        each([&](const int i, const int part) INLINED { values[i][part] = add_group<N_SIDES, BIASED>(values[i][part], tile, group, part, inputs[i], dots[i][part]); });
    }
    each([&](const int i, const int part) INLINED { sums[i][part] = fmadd(sums[i][part], values[i][part], floats(SUPER_BLOCK ? inputs[i]->scale : 1)); });
}

template <typename F> void dot_tiles(const Rows & rows, const void * const * packed, int n_inputs, float * out) {
    constexpr int MAX_QUANT = TAKES_FULL_UNSIGNED_BYTES ? 255 : F::MAX_QUANT < 32 ? 31 : F::MAX_QUANT < 64 ? 63 : F::MAX_QUANT < SIGNED ? 127 : SIGNED;
    const int n_padded = GGML_PAD(n_inputs, TILE_INPUTS);
    const void * inputs[MAX_KERNEL_INPUTS];
    for (int i = 0; i < n_padded; ++i) {
        inputs[i] = packed[i < n_inputs ? i : 0];
    }
    Tile tile;
    Floats sums[MAX_KERNEL_INPUTS][TILE_VECTORS];
    const size_t size = rows.count * rows.stride;
    const int64_t n_calls = (rows.width + TILE_WIDTH - 1) / TILE_WIDTH * n_padded / TILE_INPUTS;
    size_t prefetched = 0;
    const auto prefetch_more = [&](size_t n_bytes) {
        for (const size_t end = prefetched + n_bytes; prefetched < end && prefetched < size; prefetched += 64) {
            prefetch(rows.data + prefetched);
        }
    };
    prefetch_more(TILE_ROWS * rows.stride);
    const size_t prefetch_share = TILE_ROWS * rows.stride / n_calls;
    for (int64_t row = 0; row < rows.count; row += TILE_ROWS) {
        const int n_rows = int(rows.count - row < TILE_ROWS ? rows.count - row : TILE_ROWS);
        const char * starts[TILE_ROWS];
        for (int i = 0; i < TILE_ROWS; ++i) {
            starts[i] = rows.data + (row + (i < n_rows ? i : 0)) * rows.stride;
        }
        std::memset(sums, 0, n_padded * sizeof(sums[0]));
        for (int64_t column = 0; column < rows.width; column += TILE_WIDTH) {
            const int width = int(F::SUPER_BLOCK || rows.width - column > TILE_WIDTH ? TILE_WIDTH : rows.width - column);
            for (int part = 0; part < TILE_VECTORS; ++part) {
                unpack<F>(starts + 8 * part, column / F::WIDTH, width / F::WIDTH, part, tile);
            }
            for (int i = 0; i < n_padded; i += TILE_INPUTS) {
                prefetch_more(prefetch_share);
                multiply<typename F::Input, MAX_QUANT, F::N_SIDES, HAS_BIAS<F> || SHIFTED<F>>(tile, width / 32 * F::N_SIDES, inputs + i, column / F::Input::WIDTH, sums + i);
            }
        }
        for (int i = 0; i < n_inputs; ++i) {
            n_rows == TILE_ROWS ? std::memcpy(out + i * rows.count + row, sums[i], sizeof(sums[i])) : std::memcpy(out + i * rows.count + row, sums[i], n_rows * sizeof(float));
        }
    }
}

} // namespace
} // namespace lh
