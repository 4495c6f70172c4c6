// For a few inputs: each block is unpacked into registers and multiplied with all of them, at the pace of the RAM.
#pragma once

#include "cpu/kernels/row_kernel.hpp"
#include "cpu/kernels/format.hpp"

#include <optional>

namespace lh {
namespace {

constexpr size_t PREFETCH_DISTANCE = 3072;

// These are not local, as MSVC may take a local constant for a variable inside a lambda.
template <typename F> constexpr int AT_ONCE = F::PAIRED && F::MAX_QUANT != SIGNED ? 2 : 1;
// A block of 32 is done sooner than an addition.
template <typename F> constexpr int N_SUMS = F::SUPER_BLOCK ? 1 : 2;

template <typename F, int N> INLINE void add_block(const F & format, const Q8_0Activations * const * inputs, int64_t at, Floats * sums) {
    const Floats scale = format.scale(), minimum = bias_of(format, 0) * floats(0.125f); // all eight lanes add it
    unrolled<F::WIDTH / 32>([&](const int v) INLINED {
        const Vec codes = format.codes(v);
        unrolled<N>([&](const int i) INLINED {
            const Q8_0Activations & input = inputs[i][at * (F::WIDTH / 32) + v];
            const Floats plain = to_floats(add_dots<F::MAX_QUANT>(lanes(0), codes, load(input.q)));
            const Floats dots = (F::OFFSET ? fmadd(plain, floats(-0.125f * F::OFFSET), floats(input.total)) : plain) * scale;
            sums[i] = fmadd(sums[i], F::HAS_MINIMUM ? fmadd(dots, minimum, floats(input.total)) : dots, floats(input.scale));
        });
    });
}

template <typename F, int N> INLINE void add_block(const F & format, const Q8_KActivations * const * inputs, int64_t at, Floats * sums) {
    const Scales scales(format.scales(0), format.scales(F::N_SIDES - 1));
    Vec dots[N] = {};
    unrolled<8 / AT_ONCE<F>>([&](const int step) INLINED {
        const int v = step * AT_ONCE<F>;
        Vec codes[AT_ONCE<F>], signs[AT_ONCE<F>];
        unrolled<AT_ONCE<F>>([&](const int k) INLINED {
            if constexpr (F::HAS_SIGNS) {
                codes[k] = format.magnitudes(v + k);
                signs[k] = format.signs(v + k);
            } else {
                codes[k] = format.codes(v + k);
            }
        });
        unrolled<N>([&](const int i) INLINED {
            const auto quants = [&](int k) INLINED {
                const Vec plain = F::PAIRED ? load(inputs[i][at].paired[v + k]) : load(inputs[i][at].q + 32 * v);
                return F::HAS_SIGNS ? with_signs(plain, signs[k]) : plain;
            };
            dots[i] = scales.add_dots<F::HAS_SIGNS ? F::OFFSET : F::MAX_QUANT, AT_ONCE<F>>(dots[i], F::PAIRED ? paired_group(v, 0) : v, F::PAIRED ? paired_group(v, 1) : v,
                                                                                           [&](int k) { return codes[k]; }, quants);
            in_order(dots[i]);
        });
    });
    const Floats scale = format.scale(), biases[2] = { bias_of(format, 0), bias_of(format, F::N_SIDES - 1) };
    unrolled<N>([&](const int i) INLINED {
        const Q8_KActivations & input = inputs[i][at];
        Floats value = to_floats(dots[i]) * scale;
        unrolled<(HAS_BIAS<F> && !F::HAS_SIGNS) * F::N_SIDES>([&](const int side) INLINED {
            value = fmadd(value, biases[side], as_floats(load(F::N_SIDES == 2 ? input.side_totals[side] : input.totals)));
        });
        sums[i] = fmadd(sums[i], value, floats(input.scale));
    });
}

INLINE void prefetch_start(const Rows & rows) {
    for (size_t offset = 0; offset < PREFETCH_DISTANCE && offset < rows.count * rows.stride; offset += 64) {
        prefetch(rows.data + offset);
    }
}

// What lies past the rows belongs to another thread.
INLINE const char * ahead_of(const Rows & rows, size_t offset) {
    const size_t ahead = offset + PREFETCH_DISTANCE, size = rows.count * rows.stride;
    return ahead < size ? rows.data + ahead : rows.next ? rows.next + (ahead - size) : rows.data;
}

// Gives the blocks of all the rows one after another, and then the first again.
template <typename F> class BlockReader {
public:
    using Block = typename F::Block;

    INLINE explicit BlockReader(const Rows & rows) : rows_(rows), row_size_(rows.width / F::WIDTH * sizeof(Block)) { prefetch_start(rows); }

    INLINE const Block & next() {
        if (at_ == row_size_) {
            at_ = 0;
            row_ = row_ + rows_.stride < rows_.count * rows_.stride ? row_ + rows_.stride : 0;
            ahead_ = ahead_of(rows_, row_);
        }
        prefetch_lines<sizeof(Block)>(ahead_ + at_);
        at_ += sizeof(Block);
        return *reinterpret_cast<const Block *>(rows_.data + row_ + at_ - sizeof(Block));
    }

private:
    const Rows rows_;
    const size_t row_size_;
    size_t row_ = 0, at_ = 0; // in bytes
    const char * ahead_ = ahead_of(rows_, 0);
};

// A grid's indices and signs take long to come back from memory, so each block's are made ready during the block before.
template <typename F, int N> void dot_grid_rows(const Rows & rows, const void * const * packed, float * out) {
    const typename F::Input * inputs[N];
    unrolled<N>([&](const int i) INLINED { inputs[i] = static_cast<const typename F::Input *>(packed[i]); });
    BlockReader<F> blocks(rows);
    std::optional<F> format(F{ blocks.next() }); // as it cannot be assigned
    for (int64_t row = 0; row < rows.count; ++row) {
        Floats sums[N] = {};
        for (int64_t at = 0; at < rows.width / F::WIDTH; ++at) {
            const F next{ blocks.next() };
            add_block<F, N>(*format, inputs, at, sums);
            format.emplace(next);
        }
        unrolled<N>([&](const int i) INLINED { out[i * rows.count + row] = sum(sums[i]); });
    }
}

template <typename F, int N> void dot_rows(const Rows & rows, const void * const * packed, float * out) {
    using Block = typename F::Block;
    const typename F::Input * inputs[N];
    unrolled<N>([&](const int i) INLINED { inputs[i] = static_cast<const typename F::Input *>(packed[i]); });
    const int64_t n_blocks = rows.width / F::WIDTH;
    prefetch_start(rows);
    for (int64_t row = 0; row < rows.count; ++row) {
        const Block * blocks = reinterpret_cast<const Block *>(rows.data + row * rows.stride);
        const char * ahead = ahead_of(rows, row * rows.stride);
        Floats sums[N_SUMS<F>][N] = {};
        int64_t at = 0;
        for (; at + N_SUMS<F> <= n_blocks; at += N_SUMS<F>) {
            prefetch_lines<N_SUMS<F> * sizeof(Block)>(ahead + at * sizeof(Block));
            const F format{ blocks[at] };
            if constexpr (N_SUMS<F> == 2) {
                const F second{ blocks[at + 1] };
                add_block<F, N>(format, inputs, at, sums[0]);
                add_block<F, N>(second, inputs, at + 1, sums[1]);
            } else {
                add_block<F, N>(format, inputs, at, sums[0]);
            }
        }
        if (N_SUMS<F> > 1 && at < n_blocks) {
            add_block<F, N>(F{ blocks[at] }, inputs, at, sums[0]);
        }
        unrolled<N>([&](const int i) INLINED { out[i * rows.count + row] = sum(N_SUMS<F> > 1 ? fmadd(sums[0][i], sums[N_SUMS<F> - 1][i], floats(1)) : sums[0][i]); });
    }
}

} // namespace
} // namespace lh
