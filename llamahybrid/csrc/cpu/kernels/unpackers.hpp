// An unpacker for each quant type; format.hpp has the terms.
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
    INLINE Vec scales(int) const {
        const Vec low = lanes(read<uint32_t>(block.scales_l)) >> by_lane([](int v) { return 4 * v; }) & lanes(0x0f);
        const Vec high = lanes(uint32_t(block.scales_h) << 4) >> by_lane([](int v) { return 2 * v; }) & lanes(0x30);
        return (low | high) - lanes(32);
    }
    INLINE Vec codes(int v) const { return look_up(load_twice(kvalues_iq4nl), nibbles(block.qs + 16 * v)); }
};

// Element i, taken from one load of four. Looking indices up is bound by the number of loads.
INLINE size_t one_of_four(const uint8_t * all, int i) {
    const uint32_t four = whole(read<uint32_t>(all + i / 4 * 4));
    if (i % 4 < 2) {
        return uint8_t(four >> i % 2 * 8);
    }
    const uint32_t two = whole(four >> 16);
    return i % 2 ? two >> 8 : uint8_t(two);
}

INLINE size_t one_of_four(const uint16_t * all, int i) { return uint16_t(whole(read<uint64_t>(all + i / 4 * 4)) >> i % 4 * 16); }

// The IQ2 and IQ3 types take magnitudes from a grid, and have a sign bit for each weight and odd scales.
// `Self` gives a grid's entry by its number in the block, and where the 256 signs are.
template <typename Self, typename Block, int LARGEST, bool PAIRS = true> struct Grid : SuperBlockFormat<Block, 2 * LARGEST, LARGEST> {
    static constexpr bool HAS_SIGNS = true, PAIRED = PAIRS;

    INLINE Grid(const Block & of) : SuperBlockFormat<Block, 2 * LARGEST, LARGEST>(of) {}
    static INLINE Vec odd(Vec nibble) { return (nibble << 1) + lanes(1); }
    // Where byte `at` of vector v lies among the block's weights.
    static constexpr int place(int v, int at) { return PAIRED ? 32 * paired_group(v, at / 16) + v % 2 * 16 + at % 16 : 32 * v + at; }

    INLINE Vec magnitudes(int v) const {
        const Self & self = static_cast<const Self &>(*this);
        const int size = sizeof(*Self::grid());
        return gather(Self::grid(), [&](int i) INLINED { return self.index(place(v, size * i) / size); });
    }
    // Adding to a byte's own bit what it lacks of 128 makes the byte negative if that is set, and never 0.
    INLINE Vec signs(int v) const {
        const Vec sixteen = load_twice(static_cast<const Self &>(*this).sign_bits() + v / 4 * 16);
        const Vec spread = look_up(sixteen, by_lane([&](int i) { return place(v, 4 * i) / 8 % 16 * 0x01010101; }));
        return add_bytes(spread & by_lane([](int i) { return i % 2 ? 0x80402010 : 0x08040201; }), by_lane([](int i) { return i % 2 ? 0x01406070 : 0x787c7e7f; }));
    }
    INLINE Vec codes(int v) const { return add_bytes(with_signs(magnitudes(v), signs(v)), bytes(LARGEST)); }
};

// A word holds a scale and seven signs of each eight weights. The eighth makes the negative ones even in number.
struct SignsAndScales {
    Vec words;
    uint8_t signs[32];

    INLINE explicit SignsAndScales(Vec of) : words(of) {
        const Vec fourteen = (words & lanes(0x3fff)) | (words << 2 & lanes(0x3fff0000));
        const Vec seven = fourteen + (fourteen & lanes(0x3f803f80));
        const Vec parities = by_lane([](int i) { return i % 4 % 3 ? 0x80000080 : 0x00808000; });
        store(signs, seven | look_up(parities, (seven ^ seven >> 4) & bytes(0x0f)));
        keep_in_memory(signs);
    }
};

struct IQ2_XXS : Grid<IQ2_XXS, block_iq2_xxs, 43> {
    SignsAndScales extra;

    INLINE IQ2_XXS(const Block & of) : Grid(of), extra(odd_lanes(load(of.qs), load(of.qs + 16))) {}
    INLINE Floats scale() const { return half_at(&block) * floats(0.125f); }
    INLINE Vec scales(int) const { return odd(extra.words >> 28); }
    static INLINE const uint64_t * grid() { return iq2xxs_grid; }
    INLINE size_t index(int i) const { return one_of_four(reinterpret_cast<const uint8_t *>(block.qs), i / 4 * 8 + i % 4); }
    INLINE const uint8_t * sign_bits() const { return extra.signs; }
};

struct IQ3_XXS : Grid<IQ3_XXS, block_iq3_xxs, 62> {
    SignsAndScales extra;

    INLINE IQ3_XXS(const Block & of) : Grid(of), extra(load(of.qs + QK_K / 4)) {}
    INLINE Floats scale() const { return half_at(&block) * floats(0.25f); }
    INLINE Vec scales(int) const { return odd(extra.words >> 28); }
    static INLINE const uint32_t * grid() { return iq3xxs_grid; }
    INLINE size_t index(int i) const { return one_of_four(block.qs, i); }
    INLINE const uint8_t * sign_bits() const { return extra.signs; }
};

// An index is a byte and N_HIGH more bits. They are joined beforehand, 32 at a time.
template <int N_HIGH> class Indices {
public:
    INLINE Indices(const uint8_t * low, const uint8_t * high) {
        unrolled<2 / N_HIGH>([&](const int i) INLINED {
            // A lane gets the bits of its four indices, and each byte its own by a shift.
            const Vec fours = N_HIGH == 2 ? widen(high) : lanes(read<uint32_t>(high + 4 * i)) >> by_lane([](int lane) { return 4 * lane; }) & lanes(0x0f);
            const Vec twos = fours | fours << (16 - 2 * N_HIGH);
            store_words(all_ + 32 * i, load(low + 32 * i), (twos | twos << (8 - N_HIGH)) & bytes((1 << N_HIGH) - 1));
        });
        keep_in_memory(all_);
    }
    INLINE size_t operator[](int i) const { return one_of_four(all_, (i & ~24) | (i & 8) << 1 | (i & 16) >> 1); }

private:
    uint16_t all_[64 / N_HIGH];
};

struct IQ2_S : Grid<IQ2_S, block_iq2_s, 43, false> {
    static constexpr int N_SIDES = 2;
    Indices<2> indices;

    INLINE IQ2_S(const Block & of) : Grid(of), indices(of.qs, of.qh) {}
    INLINE Floats scale() const { return half_at(&block) * floats(0.125f); }
    INLINE Vec scales(int side) const { return odd(widen(block.scales) >> 4 * side & lanes(0x0f)); }
    static INLINE const uint64_t * grid() { return iq2s_grid; }
    INLINE size_t index(int i) const { return indices[i]; }
    INLINE const uint8_t * sign_bits() const { return block.qs + QK_K / 8; }
};

struct IQ3_S : Grid<IQ3_S, block_iq3_s, 15> {
    Indices<1> indices;

    INLINE IQ3_S(const Block & of) : Grid(of), indices(of.qs, of.qh) {}
    INLINE Vec scales(int) const { return odd(lanes(read<uint32_t>(block.scales)) >> by_lane([](int v) { return 4 * v; }) & lanes(0x0f)); }
    static INLINE const uint32_t * grid() { return iq3s_grid; }
    INLINE size_t index(int i) const { return indices[i]; }
    INLINE const uint8_t * sign_bits() const { return block.signs; }
};

} // namespace
} // namespace lh
