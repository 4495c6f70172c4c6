// An unpacker for each quant type that has no grid; format.hpp has the terms.
#pragma once

#include "cpu/kernels/format.hpp"

namespace lh {
namespace {

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <typename Block, int BITS, bool MINIMUM> struct Nibbles : BlockFormat<Block, (1 << BITS) - 1, MINIMUM ? 0 : 1 << (BITS - 1)> {
    static constexpr bool HAS_MINIMUM = MINIMUM;

    INLINE Floats minimums(int) const { return half_at(&this->block, 1); }
    INLINE Vec codes(int) const {
        const Vec low = nibbles(this->block.qs);
        if constexpr (BITS == 5) {
            return select(read<uint32_t>(this->block.qh), low | bytes(0x10), low);
        } else {
            return low;
        }
    }
};

struct Q8_0 : BlockFormat<block_q8_0, SIGNED> {
    static constexpr int MIN_INPUTS_FOR_TILES = 4;

    INLINE Vec codes(int) const { return load(block.qs); }
};

struct Q2_0 : BlockFormat<block_q2_0, 3, 1> {
    static constexpr int WIDTH = QK2_0;

    INLINE Vec codes(int v) const {
        const Vec in_place = look_up(load_twice(block.qs), by_lane([&](int i) { return (8 * v + i) * 0x01010101; })) & lanes(0xc0300c03);
        return look_up(by_lane([](int i) { return i % 4 ? i % 4 : 0x03020100; }), (in_place | in_place >> 4) & bytes(0x0f));
    }
};

struct IQ4_NL : BlockFormat<block_iq4_nl, SIGNED> {
    INLINE Vec codes(int) const { return look_up(load_twice(kvalues_iq4nl), nibbles(block.qs)); }
};

// The bits of 2^(e - 128): the codes are doubled to make them integers.
struct HalvedPowers {
    uint32_t bits[256] = {};
    constexpr HalvedPowers() {
        for (uint32_t e = 0; e < 256; ++e) {
            bits[e] = e < 2 ? 0x00200000 << e : (e - 1) << 23;
        }
    }
};
constexpr HalvedPowers HALVED_POWERS;

struct MXFP4 : BlockFormat<block_mxfp4, 28, 16> {
    static constexpr uint8_t CODES[16] = { 16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4 };

    INLINE Floats scale() const { return as_floats(lanes(HALVED_POWERS.bits[block.e])); }
    INLINE Vec codes(int) const { return look_up(load_twice(CODES), nibbles(block.qs)); }
};

// These unpack so cheaply that doing it twice costs less than a tile.
template <typename Block, int MAX_QUANT, int OFFSET = 0> struct KFormat : SuperBlockFormat<Block, MAX_QUANT, OFFSET> {
    static constexpr int MIN_INPUTS_FOR_TILES = 9;
};

INLINE Vec two_bits(const uint8_t * at, int v) { return load(at + v / 4 * 32) >> v % 4 * 2 & bytes(3); }

struct Q2_K : KFormat<block_q2_K, 3> {
    static constexpr bool HAS_MINIMUM = true;
    static constexpr int N_SIDES = 2;

    INLINE Vec nibble(int index) const { return bit_fields(load_twice(block.scales), 4, [&](int v) { return 16 * v + 4 * index; }); }
    INLINE Floats scale() const { return half_at(block.qs + sizeof(block.qs)); }
    INLINE Vec scales(int side) const { return nibble(2 * side); }
    INLINE Floats minimums(int side) const { return to_floats(lanes(0) - nibble(2 * side + 1)) * half_at(block.qs + sizeof(block.qs), 1); }
    INLINE Vec codes(int v) const { return two_bits(block.qs, v); }
};

struct Q3_K : KFormat<block_q3_K, 7, 4> {
    static constexpr int N_SIDES = 2;

    INLINE Floats scale() const { return half_at(&block.d); }
    INLINE Vec scales(int side) const {
        const Vec tail = load_twice(reinterpret_cast<const char *>(&block + 1) - 16); // the scales start at bit 16
        const Vec low = bit_fields(tail, 4, [&](int v) { return 16 + (2 * v + side) % 8 * 8 + v / 4 * 4; });
        const Vec high = bit_fields(tail, 2, [&](int v) { return 80 + (2 * v + side) % 4 * 8 + v / 2 * 2; });
        return (low | high << 4) - lanes(32);
    }
    INLINE Vec codes(int v) const { return two_bits(block.qs, v) | (moved(load(block.hmask), v, 2) & bytes(4)); }
};

// Q4_K and Q5_K.
template <typename Block, int BITS> struct KNibbles : KFormat<Block, (1 << BITS) - 1> {
    static constexpr bool HAS_MINIMUM = true, PAIRED = true;

    // The first four values have a byte each, and the others a nibble and the top bits of those bytes.
    INLINE Vec six_bits(int index) const {
        const Vec both = look_up(load_twice(&this->block), by_lane([&](uint32_t g) { return g < 4 ? 0x80808004 + 4 * index + g : 0x80800008 + g + ((4 * index + g) << 8); }));
        const Vec low = index ? both >> by_lane([](int g) { return g / 4 * 4; }) : both;
        return (low & by_lane([](int g) { return g < 4 ? 63 : 15; })) | (both >> 10 & lanes(0x30));
    }
    INLINE Vec scales(int) const { return six_bits(0); }
    INLINE Floats minimums(int) const { return to_floats(lanes(0) - six_bits(1)) * half_at(&this->block, 1); }
    INLINE Vec codes(int v) const {
        const uint8_t * qs = this->block.qs + v / 4 * 64 + v % 2 * 16;
        const Vec low = load_halves(qs, qs + 32) >> v / 2 % 2 * 4 & bytes(0x0f);
        if constexpr (BITS == 5) {
            const Vec fifth = load_twice(this->block.qh + v % 2 * 16) >> by_lane([](int i) { return i / 4 * 2; });
            return low | (moved(fifth, paired_group(v, 0), 4) & bytes(0x10));
        } else {
            return low;
        }
    }
};

struct Q6_K : KFormat<block_q6_K, 63, 32> {
    static constexpr int N_SIDES = 2;

    INLINE Floats scale() const { return half_at(&block.d); }
    INLINE Vec scales(int side) const { return bit_fields(load_twice(block.scales) ^ bytes(0x80), 8, [&](int v) { return 16 * v + 8 * side; }) - lanes(0x80); }
    INLINE Vec codes(int v) const {
        const Vec low = load(block.ql + v / 4 * 64 + v % 2 * 32) >> v / 2 % 2 * 4 & bytes(0x0f);
        return low | (moved(load(block.qh + v / 4 * 32), v % 4 * 2, 4) & bytes(0x30));
    }
};

struct IQ4_XS : SuperBlockFormat<block_iq4_xs, SIGNED> {
    static constexpr bool PAIRED = true;

    INLINE Vec scales(int) const {
        const Vec low = lanes(read<uint32_t>(block.scales_l)) >> by_lane([](int v) { return 4 * v; }) & lanes(0x0f);
        const Vec high = lanes(uint32_t(block.scales_h) << 4) >> by_lane([](int v) { return 2 * v; }) & lanes(0x30);
        return (low | high) - lanes(32);
    }
    INLINE Vec codes(int v) const {
        const uint8_t * qs = block.qs + 16 * paired_group(v, 0);
        return look_up(load_twice(kvalues_iq4nl), load_halves(qs, qs + 32) >> v % 2 * 4 & bytes(0x0f));
    }
};

} // namespace
} // namespace lh
