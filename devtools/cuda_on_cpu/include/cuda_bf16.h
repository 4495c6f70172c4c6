// bfloat16, which rounds to the nearest even value.
#pragma once

#include "cuda_fp16.h"

#include <bit>
#include <cstdint>

struct __nv_bfloat16 {
    __nv_bfloat16() = default;
    __nv_bfloat16(float value) {
        const uint32_t wide = std::bit_cast<uint32_t>(value);
        bits = uint16_t(std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16);
    }

    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
    __nv_bfloat16 & operator+=(float value) { return *this = float(*this) + value; }

    uint16_t bits;
};
using nv_bfloat16 = __nv_bfloat16;

struct alignas(4) __nv_bfloat162 {
    nv_bfloat16 x, y;
};
using nv_bfloat162 = __nv_bfloat162;

inline nv_bfloat16 __float2bfloat16(float value) { return value; }
inline float __bfloat162float(nv_bfloat16 value) { return value; }
inline float2 __bfloat1622float2(nv_bfloat162 pair) { return { pair.x, pair.y }; }
inline nv_bfloat162 __float22bfloat162_rn(float2 pair) { return { pair.x, pair.y }; }
inline nv_bfloat162 make_bfloat162(nv_bfloat16 x, nv_bfloat16 y) { return { x, y }; }
inline nv_bfloat16 __low2bfloat16(nv_bfloat162 pair) { return pair.x; }
inline nv_bfloat16 __high2bfloat16(nv_bfloat162 pair) { return pair.y; }
