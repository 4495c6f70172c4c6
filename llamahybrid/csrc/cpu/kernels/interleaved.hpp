// Blocks of eight rows with a row in each lane, which take as many bytes as the eight blocks did.
// Their scales are converted and applied for eight rows at once, and no sum runs across lanes.
//
// A *step* is four codes of each row, and a *group* is the steps that share a scale.
#pragma once

#include "cpu/kernels/row_kernel.hpp"
#include "cpu/kernels/unpackers.hpp"

namespace lh {
namespace {

static_assert(INTERLEAVED_ROWS == 8);

template <typename F> struct Interleaved;

template <> struct Interleaved<Q8_0> {
    ggml_half d[8];
    int8_t qs[8][32];

    INLINE Vec codes(int, int step) const { return load(qs[step]); }

    INLINE void put(int, const Vec * steps) {
        unrolled<8>([&](const int step) INLINED { store(qs[step], steps[step]); });
    }
};

template <> struct Interleaved<Q6_K> {
    ggml_half d[8];
    uint8_t shifted_scales[16][8];
    uint8_t qs[16][3][32]; // a group's fourth step is in the top two bits of the other three

    INLINE Vec scales(int group) const { return widen(shifted_scales[group]) - lanes(0x80); }
    INLINE Vec codes(int group, int step) const {
        const auto top_bits = [&](int of) INLINED { return load(qs[group][of]) >> (6 - 2 * of) & bytes(3 << 2 * of); };
        return step < 3 ? load(qs[group][step]) & bytes(0x3f) : top_bits(0) | top_bits(1) | top_bits(2);
    }

    INLINE void put(int v, const Vec * steps) {
        unrolled<6>([&](const int i) INLINED {
            const Vec * group = steps + i / 3 * 4;
            store(qs[2 * v + i / 3][i % 3], group[i % 3] | (group[3] << (6 - i % 3 * 2) & bytes(0xc0)));
        });
    }
};

template <typename F> void interleave(const Rows & rows, char * out) {
    static_assert(sizeof(Interleaved<F>) == 8 * sizeof(typename F::Block));
    auto * to = reinterpret_cast<Interleaved<F> *>(out);
    for (int64_t first = 0; first < rows.count; first += 8) {
        for (int64_t at = 0; at < rows.width / F::WIDTH; ++at, ++to) {
            const auto format = [&](int row) INLINED { return F{ reinterpret_cast<const typename F::Block *>(rows.data + (first + row) * rows.stride)[at] }; };
            for (int row = 0; row < 8; ++row) {
                to->d[row] = format(row).block.d;
                if constexpr (F::SUPER_BLOCK) {
                    unrolled<16>([&](const int group) INLINED { to->shifted_scales[group][row] = uint8_t(format(row).block.scales[group] + 0x80); });
                }
            }
            unrolled<F::WIDTH / 32>([&](const int v) INLINED {
                Vec steps[8];
                unrolled<8>([&](const int row) INLINED { steps[row] = format(row).codes(v); });
                transpose(steps);
                to->put(v, steps);
            });
        }
    }
}

} // namespace
} // namespace lh
