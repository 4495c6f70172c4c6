// CUDA's device language for g++, as far as ggml-cuda uses it. Types and the C API are NVIDIA's own headers.
#pragma once

#include "cuda_on_cpu.hpp"

#include <vector_functions.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <emmintrin.h>
#include <limits>
#include <math.h>
#include <type_traits>

// An Ada card, and a release that lacks the newer types.
#undef CUDART_VERSION
#define CUDART_VERSION 12040
#define __CUDA_ARCH__ 890
#define __CUDA_ARCH_LIST__ 890

#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#undef __builtin_align__
#define __shared__ static // one block runs at a time
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_align__(n) __attribute__((aligned(n)))
#define __builtin_assume(condition) ((void) 0)
#define __restrict__ // or g++ would keep shared memory in registers across a barrier

// Blocks and warps

inline void __syncthreads() { cuda_on_cpu::wait_for_block(); }
inline void __syncwarp(unsigned = ~0u) { cuda_on_cpu::exchange(); }
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) {}
[[noreturn]] inline void __trap() { cuda_on_cpu::fail("a kernel trapped"); }

template <typename T> T __shfl_sync(unsigned, T value, int from, int width = warpSize) {
    return cuda_on_cpu::shuffle(value, (cuda_on_cpu::lane & ~(width - 1)) | (from & (width - 1)));
}

template <typename T> T __shfl_xor_sync(unsigned, T value, int flipped, int width = warpSize) {
    const int lane = cuda_on_cpu::lane, other = lane ^ flipped;
    return cuda_on_cpu::shuffle(value, other > (lane | (width - 1)) ? lane : other);
}

template <typename T> T __shfl_up_sync(unsigned, T value, int distance, int width = warpSize) {
    const int lane = cuda_on_cpu::lane;
    return cuda_on_cpu::shuffle(value, (lane & (width - 1)) >= distance ? lane - distance : lane);
}

inline int __reduce_add_sync(unsigned lanes, int value) {
    const cuda_on_cpu::Exchange & all = cuda_on_cpu::exchange(value);
    unsigned sum = 0;
    for (int lane = 0; lane < warpSize; ++lane) {
        sum += (all.lanes & lanes) >> lane & 1 ? all.words[lane][0] : 0;
    }
    return int(sum);
}

inline unsigned __ballot_sync(unsigned lanes, int vote) { return unsigned(__reduce_add_sync(lanes, int(unsigned(vote != 0) << cuda_on_cpu::lane))); }
inline int __any_sync(unsigned lanes, int vote) { return __ballot_sync(lanes, vote) != 0; }
inline int __all_sync(unsigned lanes, int vote) { return __ballot_sync(lanes, !vote) == 0; }

// Arithmetic

inline int __dp4a(int a, int b, int sum) {
    return sum + int8_t(a) * int8_t(b) + int8_t(a >> 8) * int8_t(b >> 8) + int8_t(a >> 16) * int8_t(b >> 16) + (a >> 24) * (b >> 24);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; ++i) {
        picked |= unsigned(bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    }
    return picked;
}

inline unsigned __vsub4(unsigned a, unsigned b) { return _mm_cvtsi128_si32(_mm_sub_epi8(_mm_cvtsi32_si128(a), _mm_cvtsi32_si128(b))); }
inline unsigned __vsubss4(unsigned a, unsigned b) { return _mm_cvtsi128_si32(_mm_subs_epi8(_mm_cvtsi32_si128(a), _mm_cvtsi32_si128(b))); }
inline unsigned __vcmpne4(unsigned a, unsigned b) { return ~_mm_cvtsi128_si32(_mm_cmpeq_epi8(_mm_cvtsi32_si128(a), _mm_cvtsi32_si128(b))); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return unsigned(uint64_t(a) * b >> 32); }
inline int __float2int_rn(float value) { return int(lrintf(value)); }
inline unsigned __float_as_uint(float value) { return cuda_on_cpu::bits_of(value); }
inline float __frcp_rn(float value) { return 1 / value; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
#define __expf expf // glibc declares these two names
#define __isnanf std::isnan

// CUDA's ignore a NaN.
template <typename A, typename B> constexpr std::common_type_t<A, B> min(A a, B b) { return b < a || a != a ? b : a; }
template <typename A, typename B> constexpr std::common_type_t<A, B> max(A a, B b) { return a < b || a != a ? b : a; }

// Memory. No fiber is interrupted, so every access is atomic.

inline size_t __cvta_generic_to_shared(const void * address) { return size_t(static_cast<const char *>(address) - cuda_on_cpu::shared_memory); }
template <typename T> T __ldg(const T * address) { return *address; }

template <typename T, typename U> T atomicExch(T * address, U value) {
    const T old = *address;
    *address = value;
    return old;
}

template <typename T, typename U> T atomicAdd(T * address, U value) { return atomicExch(address, *address + value); }
template <typename T, typename U> T atomicOr(T * address, U value) { return atomicExch(address, *address | value); }
template <typename T, typename U> T atomicMax(T * address, U value) { return atomicExch(address, max(*address, value)); }
template <typename T, typename U> T atomicMin(T * address, U value) { return atomicExch(address, min(*address, value)); }

// The C++ overloads of the API

template <typename T> cudaError_t cudaMalloc(T ** memory, size_t size) { return cudaMalloc(reinterpret_cast<void **>(memory), size); }

template <typename T> cudaError_t cudaFuncSetAttribute(T * kernel, cudaFuncAttribute attribute, int value) {
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel), attribute, value);
}

template <typename T> cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int * n_blocks, T * kernel, int block_size, size_t shared_bytes) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(n_blocks, reinterpret_cast<const void *>(kernel), block_size, shared_bytes);
}

inline cudaError_t cudaGraphInstantiate(cudaGraphExec_t * instance, cudaGraph_t graph, void *, void *, size_t) {
    return cudaGraphInstantiate(instance, graph, 0);
}
