// Half precision, on the compiler's own type. NVIDIA's header has most of these for the device alone.
#pragma once

#include <vector_types.h>

#include <cmath>

using __half = _Float16;
using half = __half;

struct alignas(4) __half2 {
    __half2() = default;
    constexpr __half2(half x, half y) : x(x), y(y) {}

    half x, y;
};
using half2 = __half2;

inline half2 operator+(half2 a, half2 b) { return half2(a.x + b.x, a.y + b.y); }
inline half2 operator-(half2 a, half2 b) { return half2(a.x - b.x, a.y - b.y); }
inline half2 operator*(half2 a, half2 b) { return half2(a.x * b.x, a.y * b.y); }
inline half2 operator/(half2 a, half2 b) { return half2(a.x / b.x, a.y / b.y); }
inline half2 operator-(half2 a) { return half2(-a.x, -a.y); }
inline half2 & operator+=(half2 & a, half2 b) { return a = a + b; }
inline half2 & operator-=(half2 & a, half2 b) { return a = a - b; }
inline half2 & operator*=(half2 & a, half2 b) { return a = a * b; }
inline half2 & operator/=(half2 & a, half2 b) { return a = a / b; }

inline half __float2half(float value) { return half(value); }
inline float __half2float(half value) { return value; }
inline float2 __half22float2(half2 pair) { return { float(pair.x), float(pair.y) }; }
inline half2 __float22half2_rn(float2 pair) { return half2(half(pair.x), half(pair.y)); }
inline half2 make_half2(half x, half y) { return half2(x, y); }
inline half2 __half2half2(half value) { return half2(value, value); }
inline half2 __halves2half2(half x, half y) { return half2(x, y); }
inline half __low2half(half2 pair) { return pair.x; }
inline half __high2half(half2 pair) { return pair.y; }
inline float __low2float(half2 pair) { return pair.x; }
inline float __high2float(half2 pair) { return pair.y; }
inline half2 __lows2half2(half2 a, half2 b) { return half2(a.x, b.x); }
inline half2 __highs2half2(half2 a, half2 b) { return half2(a.y, b.y); }

inline half2 __hadd2(half2 a, half2 b) { return a + b; }
inline half2 __hmul2(half2 a, half2 b) { return a * b; }
inline half __hmax(half a, half b) { return half(fmaxf(a, b)); }
inline half2 __hmax2(half2 a, half2 b) { return half2(__hmax(a.x, b.x), __hmax(a.y, b.y)); }
inline unsigned __hgt2_mask(half2 a, half2 b) { return (a.x > b.x ? 0xffffu : 0) | (a.y > b.y ? 0xffff0000u : 0); }
inline half hexp(half value) { return half(expf(value)); }
inline half2 h2exp(half2 pair) { return half2(hexp(pair.x), hexp(pair.y)); }
