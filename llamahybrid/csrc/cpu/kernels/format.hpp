// What a quant type must tell the loops, and the packed inputs that go with it.
//
// An unpacker is made from one block. Its weights are `scale * (code - OFFSET) + minimum`, and
// `codes(v)` gives 32 codes of at most MAX_QUANT. A *side* is the low or the high half of such a vector.
#pragma once

#ifdef LH_NEON
#include "cpu/kernels/vectors_neon.hpp"
#else
#include "cpu/kernels/vectors_x86.hpp"
#endif

#include <cstring>

#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace lh {
namespace {

template <typename T> INLINE T read(const void * at) {
    T value;
    std::memcpy(&value, at, sizeof(value));
    return value;
}

template <int N_BYTES> INLINE void prefetch_lines(const char * start) {
    unrolled<(N_BYTES + 63) / 64>([&](const int line) INLINED { prefetch(start + 64 * line); });
}

INLINE Floats half_at(const void * at, int index = 0) { return floats_of_half(read<uint16_t>(static_cast<const char *>(at) + 2 * index)); }

// The low nibbles of 16 bytes, then their high ones.
INLINE Vec nibbles(const uint8_t * at) { return load_twice(at) >> by_lane([](int i) { return i / 4 * 4; }) & bytes(0x0f); }

// Moves bit `from` of every byte to bit `to`; the caller masks the rest off.
INLINE Vec moved(Vec a, int from, int to) { return from > to ? a >> (from - to) : a << (to - from); }

// Lane i gets `n_bits` from bit `position(i)` of 16 bytes, within one of them.
template <typename Position> INLINE Vec bit_fields(Vec twice, int n_bits, Position position) {
    const Vec picked = look_up(twice, by_lane([&](int i) { return 0x80808000 | uint32_t(position(i) / 8); }));
    return picked >> by_lane([&](int i) { return position(i) % 8; }) & lanes((1u << n_bits) - 1);
}

// Inputs are rounded as ggml rounds them for Q8_0, and for Q8_K below.
struct Q8_0Activations {
    static constexpr int WIDTH = 32, TILE_BYTES = 320; // that a tile reads of 256 values
    int8_t q[WIDTH];
    float scale, total;

    INLINE void pack(const float * x) {
        const float most = largest_magnitude(x, WIDTH), factor = most > 0 ? 127 / most : 0;
        scale = rounded_to_half(most / 127);
        total = float(round_16(x, factor, q) + round_16(x + 16, factor, q + 16));
    }
};

// The group of 32 weights whose half `v % 2` is on this side of vector v, in a PAIRED format.
constexpr int paired_group(int v, int side) { return v / 4 * 4 + v / 2 % 2 + 2 * side; }

struct alignas(32) Q8_KActivations {
    static constexpr int WIDTH = QK_K, TILE_BYTES = 384;
    int8_t q[WIDTH];
    float side_totals[2][8], totals[8];
    float scale;
    alignas(32) int8_t paired[8][2][16];

    INLINE void pack(const float * x) {
        const float most = largest_magnitude(x, WIDTH), factor = most > 0 ? 127 / most : 0;
        scale = most / 127;
        for (int v = 0; v < 8; ++v) {
            for (int side = 0; side < 2; ++side) {
                side_totals[side][v] = float(round_16(x + 32 * v + 16 * side, factor, q + 32 * v + 16 * side));
            }
            totals[v] = side_totals[0][v] + side_totals[1][v];
        }
        unrolled<16>([&](const int i) INLINED { std::memcpy(paired[i / 2][i % 2], q + 32 * paired_group(i / 2, i % 2) + i / 2 % 2 * 16, 16); });
    }
};

template <typename Input> void pack(const float * x, void * packed, int64_t width) {
    for (int64_t at = 0; at < width / Input::WIDTH; ++at) {
        static_cast<Input *>(packed)[at].pack(x + at * Input::WIDTH);
    }
}

template <typename BlockType, typename InputType, int LARGEST_QUANT, int CODE_OFFSET> struct Format {
    using Block = BlockType;
    using Input = InputType;
    static constexpr int MAX_QUANT = LARGEST_QUANT, OFFSET = CODE_OFFSET, WIDTH = Input::WIDTH;
    static constexpr bool SUPER_BLOCK = Input::WIDTH > 32;
    static constexpr bool HAS_MINIMUM = false; // if so, it has minimums(side) and no OFFSET
    static constexpr int N_SIDES = 1;          // 2 where the sides have scales of their own
    static constexpr bool PAIRED = false;      // two vectors share their scales, which saves a multiplication
    static constexpr bool HAS_SIGNS = false;   // if so, `code - OFFSET` is also given as magnitudes(v) and signs(v)
    static constexpr int N_ENTRIES = 0;        // of its grid, if it has one
    static constexpr int MIN_INPUTS_FOR_TILES = 5;

    const Block & block;

    INLINE Format(const Block & of) : block(of) {}
    INLINE Floats scale() const { return half_at(&block); }
};

// One scale() for the block.
template <typename Block, int MAX_QUANT, int OFFSET = 0> using BlockFormat = Format<Block, Q8_0Activations, MAX_QUANT, OFFSET>;
// 256 weights. Vector v's scale is scale() times lane v of scales(side).
template <typename Block, int MAX_QUANT, int OFFSET = 0> using SuperBlockFormat = Format<Block, Q8_KActivations, MAX_QUANT, OFFSET>;

// What is added to `scale * code`: for a block in every lane, for a super-block by vector.
template <typename F> constexpr bool HAS_BIAS = F::HAS_MINIMUM || F::OFFSET != 0;

template <typename F> INLINE Floats scale_of(const F & format, int side) {
    if constexpr (F::SUPER_BLOCK) {
        return to_floats(format.scales(side)) * format.scale();
    } else {
        return format.scale();
    }
}

template <typename F, int OFFSET = F::OFFSET> INLINE Floats bias_of(const F & format, int side) {
    if constexpr (F::HAS_MINIMUM) {
        return format.minimums(side);
    } else {
        return scale_of(format, side) * floats(-OFFSET);
    }
}

} // namespace
} // namespace lh
