// For many inputs: a tile of rows is unpacked once, and stays in the L1 cache for all of them.
#pragma once

#include "cpu/kernels/row_kernel.hpp"
#ifdef LH_AVX2
#include "cpu/kernels/tile_words.hpp"
#elif defined(LH_AVX512)
#include "cpu/kernels/tile_wide.hpp"
#else
#include "cpu/kernels/tile_dots.hpp"
#endif

namespace lh {
namespace {

template <typename F, int N> INLINE void multiply_tile(const Tile & tile, int width, const void * const * packed, int64_t column, Floats (*sums)[TILE_VECTORS]) {
    multiply<N, typename F::Input, TILE_MAX_QUANT<F>, F::N_SIDES, BIASED<F>>(tile, width / 32 * F::N_SIDES, packed, column / F::Input::WIDTH, sums);
}

// The inputs of a batch do not fit the L1 cache, and each is read in pieces too short for the hardware to fetch ahead.
template <typename Input> INLINE void prefetch_inputs(const void * const * packed, int first, int n_inputs, int64_t column, int64_t width) {
    if (first >= n_inputs) {
        first = 0;
        column = column + TILE_WIDTH < width ? column + TILE_WIDTH : 0;
    }
    for (int i = first; i < first + TILE_INPUTS && i < n_inputs; ++i) {
        const char * start = reinterpret_cast<const char *>(static_cast<const Input *>(packed[i]) + column / Input::WIDTH);
        prefetch_lines<Input::TILE_BYTES>(start);
    }
}

// For two inputs or more.
template <typename F, auto UNPACK = unpack_rows<F>> void dot_tiles(const Rows & rows, const void * const * packed, int n_inputs, float * out) {
    Tile tile;
    alignas(64) Floats sums[MAX_KERNEL_INPUTS][TILE_VECTORS];
    const size_t size = rows.count * rows.stride, limit = size + (rows.next ? TILE_ROWS * rows.stride : 0);
    const int64_t n_calls = (rows.width + TILE_WIDTH - 1) / TILE_WIDTH * ((n_inputs + TILE_INPUTS - 1) / TILE_INPUTS);
    size_t prefetched = 0;
    const auto prefetch_more = [&](size_t n_bytes) {
        for (const size_t end = prefetched + n_bytes < limit ? prefetched + n_bytes : limit; prefetched < end; prefetched += 64) {
            prefetch(prefetched < size ? rows.data + prefetched : rows.next + (prefetched - size));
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
        std::memset(sums, 0, n_inputs * sizeof(sums[0]));
        for (int64_t column = 0; column < rows.width; column += TILE_WIDTH) {
            const int width = int(F::SUPER_BLOCK || rows.width - column > TILE_WIDTH ? TILE_WIDTH : rows.width - column);
            for (int part = 0; part < TILE_VECTORS; ++part) {
                UNPACK(starts + 8 * part, column, width, part, tile);
            }
            for (int i = 0; i < n_inputs;) {
                prefetch_more(prefetch_share);
                prefetch_inputs<typename F::Input>(packed, i + TILE_INPUTS, n_inputs, column, rows.width);
                switch (n_inputs - i) {
                    case 2:  multiply_tile<F, 2>(tile, width, packed + i, column, sums + i); i += 2; break;
                    case 3:
                    case 5:  multiply_tile<F, 3>(tile, width, packed + i, column, sums + i); i += 3; break;
                    default: multiply_tile<F, TILE_INPUTS>(tile, width, packed + i, column, sums + i); i += TILE_INPUTS;
                }
            }
        }
        for (int i = 0; i < n_inputs; ++i) {
            n_rows == TILE_ROWS ? std::memcpy(out + i * rows.count + row, sums[i], sizeof(sums[i])) : std::memcpy(out + i * rows.count + row, sums[i], n_rows * sizeof(float));
        }
    }
}

} // namespace
} // namespace lh
