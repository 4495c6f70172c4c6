// ldmatrix, movmatrix and mma, with the fragments laid out as the PTX manual has them:
// a row of a matrix is spread over four lanes, and each lane holds one word of it for every 16 bytes.
#include "cuda_bf16.h"
#include "runtime.hpp"

#include <immintrin.h>

namespace cuda_on_cpu {

bool rounds_to_tf32 = true;

namespace {

constexpr int M = 16, N = 8, ROW_WORDS = 8, LANES_PER_ROW = 4;

struct Operands {
    alignas(32) uint32_t a[M][ROW_WORDS], b[N][ROW_WORDS]; // B's rows are the result's columns
};

// The whole product, which the first lane computes for all.
alignas(32) int32_t integer_product[M][N];
alignas(32) float float_product[M][N];

uint16_t half_word(const uint32_t * words, int index) {
    return uint16_t(words[index / 2] >> 16 * (index % 2));
}

// `n_parts` is how many times 16 bytes a row has.
Operands gather(const Exchange & all, int n_parts) {
    Operands operands = {};
    for (int from = 0; from < warpSize; ++from) {
        for (int part = 0; part < n_parts; ++part) {
            const int row = from / LANES_PER_ROW, word = LANES_PER_ROW * part + from % LANES_PER_ROW;
            operands.a[row][word] = all.words[from][2 * part];
            operands.a[row + M / 2][word] = all.words[from][2 * part + 1];
            operands.b[row][word] = all.words[from][2 * n_parts + part];
        }
    }
    return operands;
}

void multiply_integers(const Operands & operands, int n_parts) {
    constexpr int N_PAIRS = 2 * ROW_WORDS; // of 16-bit values
    const auto widen = [](const uint32_t * row, int32_t * pairs) {
        for (int part = 0; part < 2; ++part) {
            _mm256_storeu_si256(reinterpret_cast<__m256i *>(pairs) + part, _mm256_cvtepi8_epi16(reinterpret_cast<const __m128i *>(row)[part]));
        }
    };
    alignas(32) int32_t row[N_PAIRS], columns[N_PAIRS][N];
    for (int j = 0; j < N; ++j) {
        widen(operands.b[j], row);
        for (int pair = 0; pair < N_PAIRS; ++pair) {
            columns[pair][j] = row[pair];
        }
    }
    for (int i = 0; i < M; ++i) {
        widen(operands.a[i], row);
        __m256i sums = _mm256_setzero_si256();
        for (int pair = 0; pair < n_parts * N_PAIRS / 2; ++pair) {
            sums = _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_set1_epi32(row[pair]), *reinterpret_cast<const __m256i *>(columns[pair])));
        }
        _mm256_store_si256(reinterpret_cast<__m256i *>(integer_product[i]), sums);
    }
}

float element(Mma kind, const uint32_t * row, int index) {
    constexpr uint32_t TF32_BITS = 0xffffe000;
    switch (kind) {
        case Mma::TF32:        return std::bit_cast<float>(row[index] & (rounds_to_tf32 ? TF32_BITS : ~0u));
        case Mma::BF16_TO_F32: return std::bit_cast<nv_bfloat16>(half_word(row, index));
        default:               return std::bit_cast<half>(half_word(row, index));
    }
}

void multiply_floats(Mma kind, const Operands & operands) {
    const int depth = kind == Mma::TF32 ? ROW_WORDS : 2 * ROW_WORDS;
    alignas(32) float columns[2 * ROW_WORDS][N];
    for (int j = 0; j < N; ++j) {
        for (int k = 0; k < depth; ++k) {
            columns[k][j] = element(kind, operands.b[j], k);
        }
    }
    for (int i = 0; i < M; ++i) {
        __m256 sums = _mm256_setzero_ps();
        for (int k = 0; k < depth; ++k) {
            sums = _mm256_fmadd_ps(_mm256_set1_ps(element(kind, operands.a[i], k)), _mm256_load_ps(columns[k]), sums);
        }
        _mm256_store_ps(float_product[i], sums);
    }
}

} // namespace

void load_matrices(std::initializer_list<void *> fragments, const void * row, bool transposed) {
    if (lane < N * int(fragments.size())) {
        std::memcpy(outgoing->words[lane], row, LANES_PER_ROW * sizeof(uint32_t));
    }
    const auto * rows = exchange().words;
    const int across = lane / LANES_PER_ROW, along = lane % LANES_PER_ROW;
    for (void * fragment : fragments) {
        const uint32_t word = transposed ? half_word(rows[2 * along], across) | uint32_t(half_word(rows[2 * along + 1], across)) << 16 : rows[across][along];
        std::memcpy(fragment, &word, sizeof(word));
        rows += N;
    }
}

uint32_t transpose_matrix(uint32_t fragment) {
    const Exchange & all = exchange(fragment);
    const int column = lane / LANES_PER_ROW, row = 2 * (lane % LANES_PER_ROW);
    const auto at = [&](int i) { return uint32_t(half_word(all.words[i * LANES_PER_ROW + column / 2], column % 2)); };
    return at(row) | at(row + 1) << 16;
}

void multiply_matrices(Mma kind, std::initializer_list<void *> sums, std::initializer_list<uint32_t> a_then_b) {
    const bool of_integers = kind == Mma::S8_K16 || kind == Mma::S8_K32;
    const int n_parts = kind == Mma::S8_K16 ? 1 : 2;
    std::copy_n(a_then_b.begin(), 3 * n_parts, outgoing->words[lane]);
    const Exchange & all = exchange();
    if (lane == 0) {
        require(all.lanes == ~0u, "only a part of a warp came to an mma");
        of_integers ? multiply_integers(gather(all, n_parts), n_parts) : multiply_floats(kind, gather(all, n_parts));
    }
    for (int cell = 0; cell < 4; ++cell) {
        const int i = lane / LANES_PER_ROW + cell / 2 * (M / 2), j = lane % LANES_PER_ROW * 2 + cell % 2;
        if (of_integers) {
            *static_cast<int32_t *>(sums.begin()[cell]) += integer_product[i][j];
        } else if (kind == Mma::F16_TO_F16) {
            half & sum = static_cast<half *>(sums.begin()[cell / 2])[cell % 2];
            sum = half(float(sum) + float_product[i][j]);
        } else {
            *static_cast<float *>(sums.begin()[cell]) += float_product[i][j];
        }
    }
}

} // namespace cuda_on_cpu
