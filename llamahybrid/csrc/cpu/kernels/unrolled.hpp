#pragma once

// INLINE is for functions and INLINED for lambdas.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) // or compiling takes gigabytes
#define INLINE inline
#define INLINED
#elif defined(_MSC_VER) && !defined(__clang__)
#define INLINE __forceinline
#define INLINED
#else
#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#endif

// MSVC takes no attribute on a lambda in C++17, so the statement that calls the lambda has it instead.
#if __has_cpp_attribute(msvc::flatten)
#define INLINING_CALLS [[msvc::flatten]]
#else
#define INLINING_CALLS
#endif

namespace lh {
namespace {

// In place of the largest code of a format whose codes are signed, and may take the whole byte.
constexpr int SIGNED = 128;

// Or the compiler takes each value out of its vector, which is slower than a load.
template <typename T> INLINE void keep_in_memory([[maybe_unused]] T & values) {
#ifdef __GNUC__
    asm("" : "+m"(values));
#endif
}

// Or the compiler loads each part of the word by itself.
template <typename T> INLINE T whole(T word) {
#ifdef __GNUC__
    asm("" : "+r"(word));
#endif
    return word;
}

// Keeps arrays of vectors in registers. MSVC has no pragma for it.
template <int N, typename Body> INLINE void unrolled(const Body & body) {
    if constexpr (N > 0) {
        unrolled<N - 1>(body);
        INLINING_CALLS body(N - 1);
    }
}

} // namespace
} // namespace lh
