// Unpackers for the IQ1, IQ2 and IQ3 types, which look each entry of their grid up by itself.
#pragma once

#include "cpu/kernels/format.hpp"

namespace lh {
namespace {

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

// Word i of those that store_words wrote.
INLINE size_t stored_word(const uint16_t * all, int i) { return one_of_four(all, (i & ~24) | (i & 8) << 1 | (i & 16) >> 1); }

INLINE Vec odd(Vec half) { return (half << 1) + lanes(1); }

// The IQ2 and IQ3 types take magnitudes from a grid, and have a sign bit for each weight and odd scales.
// `Self` gives a grid's entry by its number in the block, and where the 256 signs are.
template <typename Self, typename Block, int LARGEST, bool PAIRS = true> struct Grid : SuperBlockFormat<Block, 2 * LARGEST, LARGEST> {
    static constexpr bool HAS_SIGNS = true, PAIRED = PAIRS;

    INLINE Grid(const Block & of) : SuperBlockFormat<Block, 2 * LARGEST, LARGEST>(of) {}
    // Where byte `at` of vector v lies among the block's weights.
    static constexpr int place(int v, int at) { return PAIRED ? 32 * paired_group(v, at / 16) + v % 2 * 16 + at % 16 : 32 * v + at; }

    INLINE Vec magnitudes(int v) const {
        const Self & self = static_cast<const Self &>(*this);
        if constexpr (HAS_FAST_GATHER && sizeof(*Self::grid()) == sizeof(uint32_t)) {
            return gather_at_once(Self::grid(), self.indices_of(v));
        } else {
            const int size = sizeof(*Self::grid());
            return gather(Self::grid(), [&](int i) INLINED { return self.index(place(v, size * i) / size); });
        }
    }
    // Adding to a byte's own bit what it lacks of 128 makes the byte negative if that is set, and never 0.
    INLINE Vec signs(int v) const {
        const Vec sixteen = load_twice(static_cast<const Self &>(*this).sign_bits() + v / 4 * 16);
        const Vec spread = look_up(sixteen, by_lane([&](int i) { return place(v, 4 * i) / 8 % 16 * 0x01010101; }));
        return add_bytes(spread & by_lane([](int i) { return i % 2 ? 0x80402010 : 0x08040201; }), by_lane([](int i) { return i % 2 ? 0x01406070 : 0x787c7e7f; }));
    }
    INLINE Vec codes(int v) const { return add_bytes(with_signs(magnitudes(v), signs(v)), bytes(LARGEST)); }
};

// Some types store seven signs of each eight weights. The eighth makes the negative ones even in number.
INLINE Vec with_eighth_signs(Vec seven) {
    const Vec parities = by_lane([](int i) { return i % 4 % 3 ? 0x80000080 : 0x00808000; });
    return seven | look_up(parities, (seven ^ seven >> 4) & bytes(0x0f));
}

// A word holds four times seven signs, and a scale.
struct SignsAndScales {
    Vec words;
    uint8_t signs[32];

    INLINE explicit SignsAndScales(Vec of) : words(of) {
        const Vec fourteen = (words & lanes(0x3fff)) | (words << 2 & lanes(0x3fff0000));
        store(signs, with_eighth_signs(fourteen + (fourteen & lanes(0x3f803f80))));
        keep_in_memory(signs);
    }
};

struct IQ2_XXS : Grid<IQ2_XXS, block_iq2_xxs, 43> {
    static constexpr int N_ENTRIES = 256;
    SignsAndScales extra;

    INLINE IQ2_XXS(const Block & of) : Grid(of), extra(odd_lanes(load(of.qs), load(of.qs + 16))) {}
    INLINE Floats scale() const { return half_at(&block) * floats(0.125f); }
    INLINE Vec scales(int) const { return odd(extra.words >> 28); }
    static INLINE const uint64_t * grid() { return iq2xxs_grid; }
    INLINE size_t index(int i) const { return one_of_four(reinterpret_cast<const uint8_t *>(block.qs), i / 4 * 8 + i % 4); }
    INLINE const uint8_t * sign_bits() const { return extra.signs; }
};

// Each 16 bits hold an index and, above it, seven signs.
struct IQ2_XS : Grid<IQ2_XS, block_iq2_xs, 43, false> {
    static constexpr int N_ENTRIES = 512, N_SIDES = 2;
    uint8_t all_signs[32];

    INLINE IQ2_XS(const Block & of) : Grid(of) {
        const auto high_bytes = [&](int part) INLINED {
            const Vec places = by_lane([&](int i) { return i % 4 / 2 == part ? 0x07050301u + i % 2 * 0x08080808u : 0x80808080u; });
            return look_up(load_halves(of.qs + 8 * part, of.qs + 16 + 8 * part), places);
        };
        store(all_signs, with_eighth_signs((high_bytes(0) | high_bytes(1)) >> 1 & bytes(0x7f)));
        keep_in_memory(all_signs);
    }
    INLINE Floats scale() const { return half_at(&block) * floats(0.125f); }
    INLINE Vec scales(int side) const { return odd(widen(block.scales) >> 4 * side & lanes(0x0f)); }
    static INLINE const uint64_t * grid() { return iq2xs_grid; }
    INLINE size_t index(int i) const { return one_of_four(block.qs, i) % N_ENTRIES; }
    INLINE const uint8_t * sign_bits() const { return all_signs; }
};

struct IQ3_XXS : Grid<IQ3_XXS, block_iq3_xxs, 62> {
    static constexpr int N_ENTRIES = 256;
    SignsAndScales extra;

    INLINE IQ3_XXS(const Block & of) : Grid(of), extra(load(of.qs + QK_K / 4)) {}
    INLINE Floats scale() const { return half_at(&block) * floats(0.25f); }
    INLINE Vec scales(int) const { return odd(extra.words >> 28); }
    static INLINE const uint32_t * grid() { return iq3xxs_grid; }
    INLINE size_t index(int i) const { return one_of_four(block.qs, i); }
    INLINE Vec indices_of(int v) const { return look_up(load(block.qs + v / 4 * 32), by_lane([&](int i) { return 0x80808000 + v % 4 * 4 + i % 4; })); }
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
    INLINE size_t operator[](int i) const { return stored_word(all_, i); }
    // The eight of vector v, in a PAIRED format.
    INLINE Vec of_vector(int v) const { return look_up(load(all_ + v / 2 * 16), by_lane([&](int i) { return 0x80800100 + 0x0202 * (v % 2 * 4 + i % 4); })); }

private:
    uint16_t all_[64 / N_HIGH];
};

struct IQ2_S : Grid<IQ2_S, block_iq2_s, 43, false> {
    static constexpr int N_ENTRIES = 1024, N_SIDES = 2;
    Indices<2> indices;

    INLINE IQ2_S(const Block & of) : Grid(of), indices(of.qs, of.qh) {}
    INLINE Floats scale() const { return half_at(&block) * floats(0.125f); }
    INLINE Vec scales(int side) const { return odd(widen(block.scales) >> 4 * side & lanes(0x0f)); }
    static INLINE const uint64_t * grid() { return iq2s_grid; }
    INLINE size_t index(int i) const { return indices[i]; }
    INLINE const uint8_t * sign_bits() const { return block.qs + QK_K / 8; }
};

struct IQ3_S : Grid<IQ3_S, block_iq3_s, 15> {
    static constexpr int N_ENTRIES = 512;
    Indices<1> indices;

    INLINE IQ3_S(const Block & of) : Grid(of), indices(of.qs, of.qh) {}
    INLINE Vec scales(int) const { return odd(lanes(read<uint32_t>(block.scales)) >> by_lane([](int v) { return 4 * v; }) & lanes(0x0f)); }
    static INLINE const uint32_t * grid() { return iq3s_grid; }
    INLINE size_t index(int i) const { return indices[i]; }
    INLINE Vec indices_of(int v) const { return indices.of_vector(v); }
    INLINE const uint8_t * sign_bits() const { return block.signs; }
};

// The IQ1 types take -1, 0 or 1 from a grid, and shift each entry up or down by an eighth. Their codes count eighths.
template <typename Block> struct Ternary : SuperBlockFormat<Block, 18, 9> {
    static constexpr int N_ENTRIES = 2048;
    uint16_t indices[32];
    uint8_t shifts[32];

    // A byte of `highs` has the high three bits of an entry's index, and then a bit that is set for a shift down.
    INLINE Ternary(const Block & of, Vec highs) : SuperBlockFormat<Block, 18, 9>(of) {
        store_words(indices, load(of.qs), highs & bytes(7));
        store(shifts, highs & bytes(8));
        keep_in_memory(indices);
        keep_in_memory(shifts);
    }
    // Lane v gets the 16 bits that belong to vector v.
    static INLINE Vec words_of(const Block & of) { return look_up(load_twice(of.qh), by_lane([](int v) { return 0x80800100 + 0x0202 * v; })); }
    // Each of a lane's first four fields gets a byte.
    template <int BITS> static INLINE Vec as_bytes(Vec fields) {
        const Vec twos = (fields & lanes((1 << 2 * BITS) - 1)) | (fields >> 2 * BITS & lanes((1 << 2 * BITS) - 1)) << 16;
        return (twos | twos << (8 - BITS)) & bytes((1 << BITS) - 1);
    }
    INLINE Vec codes(int v) const {
        const Vec entries = gather(iq1s_grid, [&](int i) INLINED { return stored_word(indices, 4 * v + i); });
        const Vec down = look_up(load_twice(shifts + v / 4 * 16), by_lane([&](int i) { return (v % 4 * 4 + i / 2) * 0x01010101; }));
        return look_up(by_lane([](int i) { return i % 4 ? 0x00001008 : 0x0200120a; }), (entries & bytes(3)) | down);
    }
};

// Each 16 bits hold four indices' high bits, a scale and a shift.
struct IQ1_S : Ternary<block_iq1_s> {
    INLINE IQ1_S(const Block & of) : Ternary(of, as_bytes<3>(words_of(of)) | (look_up(load_twice(of.qh), by_lane([](int v) { return (2 * v + 1) * 0x01010101; })) >> 4 & bytes(8))) {}
    INLINE Floats scale() const { return half_at(&block) * floats(0.125f); }
    INLINE Vec scales(int) const { return odd(words_of(block) >> 12 & lanes(7)); }
};

// Each 16 bits of `scales` hold four of them, and a quarter of the block's scale.
struct IQ1_M : Ternary<block_iq1_m> {
    static constexpr int N_SIDES = 2;

    INLINE IQ1_M(const Block & of) : Ternary(of, as_bytes<4>(words_of(of))) {}
    INLINE Floats scale() const {
        const uint64_t quarters = read<uint64_t>(block.scales) >> 12 & 0x000f000f000f000f;
        return floats_of_half(uint16_t(quarters | quarters >> 12 | quarters >> 24 | quarters >> 36)) * floats(0.125f);
    }
    INLINE Vec scales(int side) const {
        const Vec words = look_up(load_twice(reinterpret_cast<const char *>(&block + 1) - 16), by_lane([](int v) { return 0x80800908 + v / 2 * 0x0202; }));
        return odd(words >> by_lane([&](int v) { return v % 2 * 6 + 3 * side; }) & lanes(7));
    }
};

} // namespace
} // namespace lh
