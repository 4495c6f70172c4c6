#pragma once

#include <cstddef>

#if defined(_MSC_VER) && defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace lh {

// For rows that are too scattered for the hardware to guess the next.
inline void prefetch_bytes([[maybe_unused]] const char * data, size_t size) {
    for (size_t at = 0; at < size + 63; at += 64) {
#if defined(__GNUC__)
        __builtin_prefetch(data + (at < size ? at : size - 1));
#elif defined(_M_X64)
        _mm_prefetch(data + (at < size ? at : size - 1), _MM_HINT_T0);
#endif
    }
}

} // namespace lh
