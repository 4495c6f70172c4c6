// SIMD wrappers for NEON with dot products. vectors_x86.hpp says what each does.
#pragma once

#include "cpu/kernels/unrolled.hpp"

#include <arm_neon.h>
#include <cstdint>

namespace lh {
namespace {

struct Vec { uint32x4_t low, high; };
struct Floats { float32x4_t low, high; };

#define BY_HALF(f, ...) { f(low, __VA_ARGS__), f(high, __VA_ARGS__) }
#define BINARY(half, op) op(a.half, b.half)

INLINE uint8x16_t u8(uint32x4_t a) { return vreinterpretq_u8_u32(a); }
INLINE int32x4_t s32(uint32x4_t a) { return vreinterpretq_s32_u32(a); }
INLINE uint32x4_t load_half(const void * at) { return vreinterpretq_u32_u8(vld1q_u8(static_cast<const uint8_t *>(at))); }
INLINE Vec load_halves(const void * low, const void * high) { return { load_half(low), load_half(high) }; }
INLINE Vec load(const void * at) { return load_halves(at, static_cast<const char *>(at) + 16); }
INLINE Vec load_twice(const void * at) { return load_halves(at, at); }
template <typename T> INLINE void in_order(T &) {}
INLINE void prefetch(const char * at) { __builtin_prefetch(at); }

INLINE Vec widen(const void * bytes) {
    const uint16x8_t words = vmovl_u8(vld1_u8(static_cast<const uint8_t *>(bytes)));
    return { vmovl_u16(vget_low_u16(words)), vmovl_high_u16(words) };
}

INLINE void store(void * at, Vec a) {
    vst1q_u8(static_cast<uint8_t *>(at), u8(a.low));
    vst1q_u8(static_cast<uint8_t *>(at) + 16, u8(a.high));
}

INLINE Vec lanes(uint32_t value) { return { vdupq_n_u32(value), vdupq_n_u32(value) }; }
INLINE Vec bytes(int value) { return lanes(0x01010101u * uint8_t(value)); }

template <typename F> INLINE Vec by_lane(F f) {
    uint32_t values[8];
    unrolled<8>([&](const int i) INLINED { values[i] = uint32_t(f(i)); });
    return load(values);
}

template <typename Entry, typename Index> INLINE Vec gather(const Entry * table, Index index) {
    Entry values[32 / sizeof(Entry)];
    unrolled<32 / sizeof(Entry)>([&](const int i) INLINED { values[i] = table[index(i)]; });
    return load(values);
}

INLINE void store_words(uint16_t * at, Vec low, Vec high) {
    const auto put = [&](int i, uint8x16_t bytes) { vst1q_u16(at + 8 * i, vreinterpretq_u16_u8(bytes)); };
    put(0, vzip1q_u8(u8(low.low), u8(high.low)));
    put(1, vzip1q_u8(u8(low.high), u8(high.high)));
    put(2, vzip2q_u8(u8(low.low), u8(high.low)));
    put(3, vzip2q_u8(u8(low.high), u8(high.high)));
}

INLINE uint32x4_t signed_by(uint32x4_t values, uint32x4_t signs) {
    const int8x16_t plain = vreinterpretq_s8_u32(values);
    return vreinterpretq_u32_s8(vbslq_s8(vcltzq_s8(vreinterpretq_s8_u32(signs)), vnegq_s8(plain), plain));
}

INLINE uint32x4_t added_bytes(uint32x4_t a, uint32x4_t b) { return vreinterpretq_u32_u8(vaddq_u8(u8(a), u8(b))); }
INLINE uint32x4_t shifted_right(uint32x4_t a, uint32x4_t n) { return vshlq_u32(a, vnegq_s32(s32(n))); }
INLINE uint32x4_t looked_up(uint32x4_t table, uint32x4_t indices) { return vreinterpretq_u32_u8(vqtbl1q_u8(u8(table), u8(indices))); }
INLINE uint32x4_t tested(uint32x4_t a, uint32x4_t b) { return vreinterpretq_u32_u8(vtstq_u8(u8(a), u8(b))); }

INLINE Vec operator&(Vec a, Vec b) { return BY_HALF(BINARY, vandq_u32); }
INLINE Vec operator|(Vec a, Vec b) { return BY_HALF(BINARY, vorrq_u32); }
INLINE Vec operator^(Vec a, Vec b) { return BY_HALF(BINARY, veorq_u32); }
INLINE Vec operator+(Vec a, Vec b) { return BY_HALF(BINARY, vaddq_u32); }
INLINE Vec operator-(Vec a, Vec b) { return BY_HALF(BINARY, vsubq_u32); }
INLINE Vec operator>>(Vec a, Vec b) { return BY_HALF(BINARY, shifted_right); }
INLINE Vec operator>>(Vec a, int n) { return a >> lanes(uint32_t(n)); }
INLINE Vec operator<<(Vec a, int n) { return a >> -n; }
INLINE Vec odd_lanes(Vec a, Vec b) { return { vuzp2q_u32(a.low, a.high), vuzp2q_u32(b.low, b.high) }; }
INLINE Vec look_up(Vec a, Vec b) { return BY_HALF(BINARY, looked_up); }
INLINE Vec with_signs(Vec a, Vec b) { return BY_HALF(BINARY, signed_by); }
INLINE Vec add_bytes(Vec a, Vec b) { return BY_HALF(BINARY, added_bytes); }

INLINE Vec select(uint32_t bits, Vec if_set, Vec if_clear) {
    const Vec a = look_up(lanes(bits), by_lane([](int i) { return i / 2 * 0x01010101; }));
    const Vec b = by_lane([](int i) { return i % 2 ? 0x80402010 : 0x08040201; });
    const Vec set = BY_HALF(BINARY, tested);
    return { vbslq_u32(set.low, if_set.low, if_clear.low), vbslq_u32(set.high, if_set.high, if_clear.high) };
}

INLINE void transpose(Vec * rows) {
    for (int round = 0; round < 3; ++round) {
        Vec zipped[8];
        unrolled<4>([&](const int i) INLINED {
            zipped[2 * i] = { vzip1q_u32(rows[i].low, rows[i + 4].low), vzip2q_u32(rows[i].low, rows[i + 4].low) };
            zipped[2 * i + 1] = { vzip1q_u32(rows[i].high, rows[i + 4].high), vzip2q_u32(rows[i].high, rows[i + 4].high) };
        });
        unrolled<8>([&](const int i) INLINED { rows[i] = zipped[i]; });
    }
}

INLINE Floats floats(float value) { return { vdupq_n_f32(value), vdupq_n_f32(value) }; }
INLINE Floats floats_of_half(uint16_t bits) { return floats(vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits))), 0)); }
INLINE Floats to_floats(Vec a) { return { vcvtq_f32_s32(s32(a.low)), vcvtq_f32_s32(s32(a.high)) }; }
INLINE Floats as_floats(Vec a) { return { vreinterpretq_f32_u32(a.low), vreinterpretq_f32_u32(a.high) }; }
INLINE Vec as_bits(Floats a) { return { vreinterpretq_u32_f32(a.low), vreinterpretq_u32_f32(a.high) }; }
INLINE Floats operator*(Floats a, Floats b) { return BY_HALF(BINARY, vmulq_f32); }
INLINE Floats operator/(Floats a, Floats b) { return BY_HALF(BINARY, vdivq_f32); }
INLINE Floats operator+(Floats a, Floats b) { return BY_HALF(BINARY, vaddq_f32); }
INLINE Floats operator-(Floats a, Floats b) { return BY_HALF(BINARY, vsubq_f32); }
INLINE Floats maximum(Floats a, Floats b) { return BY_HALF(BINARY, vmaxq_f32); }
INLINE float square_root(float value) { return vget_lane_f32(vsqrt_f32(vdup_n_f32(value)), 0); }
INLINE float largest_of(Floats a) { return vmaxvq_f32(vmaxq_f32(a.low, a.high)); }
INLINE Floats fmadd(Floats sum, Floats a, Floats b) { return { vfmaq_f32(sum.low, a.low, b.low), vfmaq_f32(sum.high, a.high, b.high) }; }
INLINE float first(Floats a) { return vgetq_lane_f32(a.low, 0); }
INLINE float rounded_to_half(float value) { return vgetq_lane_f32(vcvt_f32_f16(vcvt_f16_f32(vdupq_n_f32(value))), 0); }
INLINE float sum(Floats a) { return vaddvq_f32(vaddq_f32(a.low, a.high)); }

INLINE Floats load_halves_as_floats(const void * at) {
    const float16x8_t halves = vreinterpretq_f16_u32(load_half(at));
    return { vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves) };
}

INLINE Floats sum_of_each(const Floats * eight) {
    const auto two = [&](int i) { return vpaddq_f32(vaddq_f32(eight[i].low, eight[i].high), vaddq_f32(eight[i + 1].low, eight[i + 1].high)); };
    return { vpaddq_f32(two(0), two(2)), vpaddq_f32(two(4), two(6)) };
}

template <typename F> INLINE Floats lane_of_each(F f) {
    float values[8];
    unrolled<8>([&](const int i) INLINED { values[i] = first(f(i)); });
    return as_floats(load(values));
}

INLINE float largest_magnitude(const float * x, int n) {
    float32x4_t most = vdupq_n_f32(0);
    for (int i = 0; i < n; i += 4) {
        most = vmaxq_f32(most, vabsq_f32(vld1q_f32(x + i)));
    }
    return vmaxvq_f32(most);
}

INLINE int round_16(const float * x, float factor, int8_t * out) {
    const auto four = [&](int at) { return vqmovn_s32(vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(x + at), factor))); };
    const auto eight = [&](int at) { return vqmovn_s16(vcombine_s16(four(at), four(at + 4))); };
    const int8x16_t all = vcombine_s8(eight(0), eight(8));
    vst1q_s8(out, all);
    return vaddlvq_s8(all);
}

INLINE uint32x4_t add_dot(uint32x4_t sums, uint32x4_t a, uint32x4_t b) {
    return vreinterpretq_u32_s32(vdotq_s32(s32(sums), vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b)));
}

template <int MAX_QUANT> INLINE Vec add_dots(Vec sums, Vec codes, Vec inputs) {
    static_assert(MAX_QUANT <= SIGNED);
    return { add_dot(sums.low, codes.low, inputs.low), add_dot(sums.high, codes.high, inputs.high) };
}

template <int MAX_QUANT> INLINE Vec add_dots(Vec sums, Vec codes, Vec inputs, Vec more_codes, Vec more_inputs) {
    return add_dots<MAX_QUANT>(add_dots<MAX_QUANT>(sums, codes, inputs), more_codes, more_inputs);
}

constexpr bool HAS_DOT_PRODUCTS = true, TAKES_FULL_UNSIGNED_BYTES = false, HAS_FAST_GATHER = false;

class Scales {
public:
    INLINE Scales(Vec low, Vec high) {
        store(low_, low);
        store(high_, high);
    }

    template <int MAX_QUANT, int N, typename Codes, typename Inputs> INLINE Vec add_dots(Vec sums, int low, int high, Codes codes, Inputs inputs) const {
        Vec dots = lanes(0);
        unrolled<N>([&](const int i) INLINED { dots = lh::add_dots<MAX_QUANT>(dots, codes(i), inputs(i)); });
        return { vmlaq_n_u32(sums.low, dots.low, low_[low]), vmlaq_n_u32(sums.high, dots.high, high_[high]) };
    }

private:
    uint32_t low_[8], high_[8];
};

} // namespace
} // namespace lh
