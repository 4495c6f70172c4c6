// SIMD wrappers for AVX2, with VNNI and AVX-512's masks where the build of this file has them.
#pragma once

#include "cpu/kernels/unrolled.hpp"

#include <cstdint>
#include <immintrin.h>

namespace lh {
namespace {

// 32 bytes, or eight lanes of 32 bits.
struct Vec { __m256i v; };
struct Floats { __m256 v; };

#ifdef LH_AVX512
// GCC 12 warns of an uninitialised value in some intrinsics, but not in their masked forms.
constexpr __mmask32 ALL_WORDS = ~__mmask32(0);
constexpr __mmask16 ALL_LANES = 0xffff;
constexpr __mmask8 ALL_EIGHT = 0xff;
#endif

INLINE __m128i load_half(const void * at) { return _mm_loadu_si128(static_cast<const __m128i *>(at)); }
INLINE Vec load(const void * at) { return { _mm256_loadu_si256(static_cast<const __m256i *>(at)) }; }
INLINE Vec load_twice(const void * at) { return { _mm256_broadcastsi128_si256(load_half(at)) }; }
INLINE Vec load_halves(const void * low, const void * high) { return { _mm256_inserti128_si256(_mm256_castsi128_si256(load_half(low)), load_half(high), 1) }; }
INLINE Vec widen(const void * bytes) { return { _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i *>(bytes))) }; }
INLINE void store(void * at, Vec a) { _mm256_storeu_si256(static_cast<__m256i *>(at), a.v); }
INLINE void prefetch(const char * at) { _mm_prefetch(at, _MM_HINT_T0); }

// GCC would regroup a long sum, and then spill its terms.
template <typename T> INLINE void in_order([[maybe_unused]] T & sum) {
#ifdef __GNUC__
    asm volatile("" : "+v"(sum.v));
#endif
}

INLINE Vec bytes(int value) { return { _mm256_set1_epi8(char(value)) }; }
INLINE Vec lanes(uint32_t value) { return { _mm256_set1_epi32(int(value)) }; }
template <typename F> INLINE Vec by_lane(F f) { INLINING_CALLS return { _mm256_setr_epi32(int(f(0)), int(f(1)), int(f(2)), int(f(3)), int(f(4)), int(f(5)), int(f(6)), int(f(7))) }; }

// Inserting from memory takes the fewest instructions. A real gather is slower on most processors.
template <typename Index> INLINE Vec gather(const uint32_t * table, Index index) {
    const auto four = [&](int i) INLINED {
        const __m128i two = _mm_insert_epi32(_mm_cvtsi32_si128(int(table[index(i)])), int(table[index(i + 1)]), 1);
        return _mm_insert_epi32(_mm_insert_epi32(two, int(table[index(i + 2)]), 2), int(table[index(i + 3)]), 3);
    };
    return { _mm256_inserti128_si256(_mm256_castsi128_si256(four(0)), four(4), 1) };
}

template <typename Index> INLINE Vec gather(const uint64_t * table, Index index) {
    const auto two = [&](int i) INLINED {
        const __m128 one = _mm_castsi128_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(table + index(i))));
        return _mm_castps_si128(_mm_loadh_pi(one, reinterpret_cast<const __m64 *>(table + index(i + 1))));
    };
    return { _mm256_inserti128_si256(_mm256_castsi128_si256(two(0)), two(2), 1) };
}

// The processors that have AVX-VNNI without AVX-512 are Intel's, whose performance cores gather eight lanes faster than that, but not four.
#ifdef LH_AVX_VNNI
constexpr bool HAS_FAST_GATHER = true;
#else
constexpr bool HAS_FAST_GATHER = false;
#endif

INLINE Vec gather_at_once(const uint32_t * table, Vec indices) { return { _mm256_i32gather_epi32(reinterpret_cast<const int *>(table), indices.v, sizeof(*table)) }; }

// Words of a low and a high byte, in this order: 0 to 7, 16 to 23, 8 to 15, 24 to 31.
INLINE void store_words(uint16_t * at, Vec low, Vec high) {
    store(at, { _mm256_unpacklo_epi8(low.v, high.v) });
    store(at + 16, { _mm256_unpackhi_epi8(low.v, high.v) });
}

// Negates each byte whose sign is negative. No sign is 0, unless its value is.
INLINE Vec with_signs(Vec values, Vec signs) { return { _mm256_sign_epi8(values.v, signs.v) }; }
INLINE Vec add_bytes(Vec a, Vec b) { return { _mm256_add_epi8(a.v, b.v) }; }

INLINE Vec operator&(Vec a, Vec b) { return { _mm256_and_si256(a.v, b.v) }; }
INLINE Vec operator|(Vec a, Vec b) { return { _mm256_or_si256(a.v, b.v) }; }
INLINE Vec operator^(Vec a, Vec b) { return { _mm256_xor_si256(a.v, b.v) }; }
INLINE Vec operator+(Vec a, Vec b) { return { _mm256_add_epi32(a.v, b.v) }; }
INLINE Vec operator-(Vec a, Vec b) { return { _mm256_sub_epi32(a.v, b.v) }; }
INLINE Vec operator<<(Vec a, int n) { return n ? Vec{ _mm256_slli_epi32(a.v, n) } : a; }
INLINE Vec operator>>(Vec a, int n) { return n ? Vec{ _mm256_srli_epi32(a.v, n) } : a; }
INLINE Vec operator>>(Vec a, Vec n) { return { _mm256_srlv_epi32(a.v, n.v) }; }

INLINE Vec odd_lanes(Vec a, Vec b) {
    const __m256 mixed = _mm256_shuffle_ps(_mm256_castsi256_ps(a.v), _mm256_castsi256_ps(b.v), _MM_SHUFFLE(3, 1, 3, 1));
    return { _mm256_permute4x64_epi64(_mm256_castps_si256(mixed), _MM_SHUFFLE(3, 1, 2, 0)) };
}

// Within each half. An index of 0x80 gives 0.
INLINE Vec look_up(Vec table, Vec indices) { return { _mm256_shuffle_epi8(table.v, indices.v) }; }

// Byte i by bit i.
INLINE Vec select(uint32_t bits, Vec if_set, Vec if_clear) {
#ifdef LH_AVX512
    return { _mm256_mask_blend_epi8(bits, if_clear.v, if_set.v) };
#else
    const Vec own_bit = by_lane([](int i) { return i % 2 ? 0x80402010 : 0x08040201; });
    const Vec spread = look_up(lanes(bits), by_lane([](int i) { return i / 2 * 0x01010101; }));
    return { _mm256_blendv_epi8(if_clear.v, if_set.v, _mm256_cmpeq_epi8((spread & own_bit).v, own_bit.v)) };
#endif
}

INLINE void transpose(Vec * rows) {
    __m256i twos[8], fours[8];
    unrolled<4>([&](const int i) INLINED {
        twos[2 * i] = _mm256_unpacklo_epi32(rows[2 * i].v, rows[2 * i + 1].v);
        twos[2 * i + 1] = _mm256_unpackhi_epi32(rows[2 * i].v, rows[2 * i + 1].v);
    });
    unrolled<4>([&](const int i) INLINED {
        const int from = i / 2 * 4 + i % 2;
        fours[2 * i] = _mm256_unpacklo_epi64(twos[from], twos[from + 2]);
        fours[2 * i + 1] = _mm256_unpackhi_epi64(twos[from], twos[from + 2]);
    });
    unrolled<4>([&](const int i) INLINED {
        rows[i].v = _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20);
        rows[i + 4].v = _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31);
    });
}

INLINE Floats floats(float value) { return { _mm256_set1_ps(value) }; }
INLINE Floats floats_of_half(uint16_t bits) { return { _mm256_cvtph_ps(_mm_set1_epi16(short(bits))) }; }
INLINE Floats to_floats(Vec a) { return { _mm256_cvtepi32_ps(a.v) }; }
INLINE Floats as_floats(Vec a) { return { _mm256_castsi256_ps(a.v) }; }
INLINE Vec as_bits(Floats a) { return { _mm256_castps_si256(a.v) }; }
INLINE Floats operator*(Floats a, Floats b) { return { _mm256_mul_ps(a.v, b.v) }; }
INLINE Floats operator/(Floats a, Floats b) { return { _mm256_div_ps(a.v, b.v) }; }
INLINE Floats operator+(Floats a, Floats b) { return { _mm256_add_ps(a.v, b.v) }; }
INLINE Floats operator-(Floats a, Floats b) { return { _mm256_sub_ps(a.v, b.v) }; }
INLINE Floats maximum(Floats a, Floats b) { return { _mm256_max_ps(a.v, b.v) }; } // a NaN in `b` is kept
INLINE Floats load_halves_as_floats(const void * at) { return { _mm256_cvtph_ps(load_half(at)) }; }
INLINE float square_root(float value) { return _mm_cvtss_f32(_mm_sqrt_ss(_mm_set_ss(value))); }
INLINE Floats fmadd(Floats sum, Floats a, Floats b) { return { _mm256_fmadd_ps(a.v, b.v, sum.v) }; }
INLINE float first(Floats a) { return _mm256_cvtss_f32(a.v); }
INLINE float rounded_to_half(float value) { return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtps_ph(_mm_set_ss(value), _MM_FROUND_TO_NEAREST_INT))); }

// Lane i is f(i), all of whose lanes are equal.
template <typename F> INLINE Floats lane_of_each(F f) {
    const auto two = [&](int i) INLINED { return _mm256_blend_ps(f(i).v, f(i + 1).v, 0xaa); };
    return { _mm256_blend_ps(_mm256_blend_ps(two(0), two(2), 0xcc), _mm256_blend_ps(two(4), two(6), 0xcc), 0xf0) };
}

INLINE float sum(Floats a) {
    __m128 x = _mm_add_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
    x = _mm_add_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)));
}

// Lane i is the sum of eight[i].
INLINE Floats sum_of_each(const Floats * eight) {
    const auto two = [&](int i) INLINED { return _mm256_add_ps(_mm256_unpacklo_ps(eight[i].v, eight[i + 1].v), _mm256_unpackhi_ps(eight[i].v, eight[i + 1].v)); };
    const auto four = [](__m256 a, __m256 b) INLINED { return _mm256_add_ps(_mm256_blend_ps(a, b, 0xcc), _mm256_shuffle_ps(a, b, _MM_SHUFFLE(1, 0, 3, 2))); };
    const __m256 low = four(two(0), two(2)), high = four(two(4), two(6));
    return { _mm256_add_ps(_mm256_blend_ps(low, high, 0xf0), _mm256_permute2f128_ps(low, high, 0x21)) };
}

INLINE float largest_of(Floats a) {
    __m128 m = _mm_max_ps(_mm256_castps256_ps128(a.v), _mm256_extractf128_ps(a.v, 1));
    m = _mm_max_ps(m, _mm_movehl_ps(m, m));
    return _mm_cvtss_f32(_mm_max_ss(m, _mm_movehdup_ps(m)));
}

INLINE float largest_magnitude(const float * x, int n) {
    __m256 most = _mm256_setzero_ps();
    for (int i = 0; i < n; i += 8) {
        most = _mm256_max_ps(most, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + i)));
    }
    return largest_of({ most });
}

// Rounds 16 values to bytes and returns their sum.
INLINE int round_16(const float * x, float factor, int8_t * out) {
    const auto rounded = [&](int at) { return _mm_cvtps_epi32(_mm_mul_ps(_mm_loadu_ps(x + at), _mm_set1_ps(factor))); };
    const __m128i all = _mm_packs_epi16(_mm_packs_epi32(rounded(0), rounded(4)), _mm_packs_epi32(rounded(8), rounded(12)));
    _mm_storeu_si128(reinterpret_cast<__m128i *>(out), all);
    const __m128i sums = _mm_sad_epu8(_mm_xor_si128(all, _mm_set1_epi8(-128)), _mm_setzero_si128());
    return _mm_cvtsi128_si32(sums) + _mm_extract_epi32(sums, 2) - 16 * 128;
}

#if defined(LH_AVX512)
#define VNNI(name) _mm256_##name##_epi32
#elif defined(LH_AVX_VNNI)
#define VNNI(name) _mm256_##name##_avx_epi32
#endif

INLINE Vec plus_word_products(Vec sums, __m256i a, __m256i b) {
#ifdef VNNI
    return { VNNI(dpwssd)(sums.v, a, b) };
#else
    return sums + Vec{ _mm256_madd_epi16(a, b) };
#endif
}

// x86 multiplies unsigned bytes by signed ones, so signed codes hand their signs to the inputs.
template <int MAX_QUANT> INLINE __m256i pair_products(Vec codes, Vec inputs) {
    return MAX_QUANT == SIGNED ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes.v), _mm256_sign_epi8(inputs.v, codes.v)) : _mm256_maddubs_epi16(codes.v, inputs.v);
}

// Adds to each lane the products of its four bytes. No code exceeds MAX_QUANT.
template <int MAX_QUANT> INLINE Vec add_dots(Vec sums, Vec codes, Vec inputs) {
#ifdef VNNI
    return { MAX_QUANT == SIGNED ? VNNI(dpbusd)(sums.v, _mm256_abs_epi8(codes.v), _mm256_sign_epi8(inputs.v, codes.v)) : VNNI(dpbusd)(sums.v, codes.v, inputs.v) };
#else
    static_assert(2 * MAX_QUANT * 127 <= INT16_MAX);
    return plus_word_products(sums, pair_products<MAX_QUANT>(codes, inputs), _mm256_set1_epi16(1));
#endif
}

// The same for two pairs of vectors, which plain AVX2 adds while they are still words.
template <int MAX_QUANT> INLINE Vec add_dots(Vec sums, Vec codes, Vec inputs, Vec more_codes, Vec more_inputs) {
#ifdef VNNI
    return add_dots<MAX_QUANT>(add_dots<MAX_QUANT>(sums, codes, inputs), more_codes, more_inputs);
#else
    static_assert(4 * MAX_QUANT * 127 <= INT16_MAX);
    return plus_word_products(sums, _mm256_add_epi16(pair_products<MAX_QUANT>(codes, inputs), pair_products<MAX_QUANT>(more_codes, more_inputs)), _mm256_set1_epi16(1));
#endif
}

#ifdef VNNI
constexpr bool HAS_DOT_PRODUCTS = true, TAKES_FULL_UNSIGNED_BYTES = true;
#else
constexpr bool HAS_DOT_PRODUCTS = false, TAKES_FULL_UNSIGNED_BYTES = false;
#endif

// Eight whole-number scales for the low halves of vectors, and eight for the high halves.
class Scales {
public:
    INLINE Scales(Vec low, Vec high) : words_{ _mm256_permute4x64_epi64(_mm256_packs_epi32(low.v, high.v), _MM_SHUFFLE(3, 1, 2, 0)) } {}

    // As add_dots over N vectors, with each half's products times its scale.
    template <int MAX_QUANT, int N, typename Codes, typename Inputs> INLINE Vec add_dots(Vec sums, int low, int high, Codes codes, Inputs inputs) const {
        static_assert(2 * N * MAX_QUANT * 127 <= INT16_MAX);
        __m256i pairs = _mm256_setzero_si256();
        unrolled<N>([&](const int i) INLINED { pairs = _mm256_add_epi16(pairs, pair_products<MAX_QUANT>(codes(i), inputs(i))); });
        return plus_word_products(sums, pairs, look_up(words_, by_lane([&](int i) { return 0x01000100 + 0x02020202 * (i < 4 ? low : high); })).v);
    }

private:
    Vec words_;
};

} // namespace
} // namespace lh
