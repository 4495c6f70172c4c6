// Flash attention over one block of cells. Each key and value is read once for all the queries.
#pragma once

#include "cpu/kernels/float_kernels.hpp"
#include "cpu/kernels/float_math.hpp"

#include <cstring>

namespace lh {
namespace {

// Few queries: a vector is eight elements of a head.

// One token's queries for one block. Each pass over the block takes up to four of them.
struct FewQueries {
    const char * keys[FEW_QUERIES_BLOCK], * values[FEW_QUERIES_BLOCK];
    int n_cells, key_size, value_size;
    Upcoming upcoming;
    int prefetch_step; // for each 64 bytes that a pass reads
};

template <int N, int N_KEYS = 8 / N> INLINE void score_few(FewQueries & block, const float * queries, float (*scores)[FEW_QUERIES_BLOCK]) {
    const char * upcoming = block.upcoming.keys;
    const size_t size = block.key_size, step = block.prefetch_step;
    for (int cell = 0; cell < block.n_cells; cell += N_KEYS) {
        Floats dots[8] = {};
        for (size_t first = 0; first < size; first += FLOAT_KERNEL_STEP) {
            unrolled<N_KEYS / 2>([&](int) INLINED { prefetch(upcoming += step); });
            unrolled<2>([&](const int half) INLINED {
                const size_t at = first + 8 * half;
                Floats some[N];
                unrolled<N>([&](const int i) INLINED { in_order(some[i] = load_floats(queries + i * size + at)); });
                unrolled<N_KEYS>([&](const int k) INLINED {
                    const Floats key = load_halves_as_floats(block.keys[cell + k] + 2 * at);
                    unrolled<N>([&](const int i) INLINED { dots[i * N_KEYS + k] = fmadd(dots[i * N_KEYS + k], key, some[i]); });
                });
            });
        }
        float eight[8];
        store(eight, sum_of_each(dots));
        unrolled<N>([&](const int i) INLINED { std::memcpy(&scores[i][cell], eight + i * N_KEYS, N_KEYS * sizeof(float)); });
    }
    block.upcoming.keys = upcoming;
}

// Turns a query's scores into weights, and returns the factor for what it has summed before.
INLINE Floats weigh_few(float * scores, const float * mask, float & largest, float & total) {
    Floats masked[FEW_QUERIES_BLOCK / 8], most = floats(largest), weights = floats(0);
    unrolled<FEW_QUERIES_BLOCK / 8>([&](const int i) INLINED {
        masked[i] = load_floats(scores + 8 * i) + load_floats(mask + 8 * i);
        most = maximum(most, masked[i]);
    });
    most = floats(largest_of(most));
    unrolled<FEW_QUERIES_BLOCK / 8>([&](const int i) INLINED {
        const Floats weight = exponential(masked[i] - most);
        store(scores + 8 * i, weight);
        weights = weights + weight;
    });
    const Floats factor = exponential(floats(largest) - most);
    largest = first(most);
    total = total * first(factor) + sum(weights);
    return factor;
}

template <int N, int N_VECTORS> INLINE void add_values_few(FewQueries & block, const float (*weights)[FEW_QUERIES_BLOCK], const Floats * factors, size_t at, float * sums) {
    const char * upcoming = block.upcoming.values;
    const size_t size = block.value_size, step = block.prefetch_step;
    Floats some[N][N_VECTORS];
    const auto each = [](auto body) INLINED { unrolled<N * N_VECTORS>([&](const int k) INLINED { body(k % N, k / N); }); };
    each([&](int i, int v) INLINED { some[i][v] = load_floats(sums + i * size + at + 8 * v) * factors[i]; });
    for (size_t first = 0, n_cells = block.n_cells; first < n_cells; first += 2) {
        unrolled<N_VECTORS / 2>([&](int) INLINED { prefetch(upcoming += step); });
        unrolled<2>([&](const int k) INLINED {
            each([&](int i, int v) INLINED { some[i][v] = fmadd(some[i][v], load_halves_as_floats(block.values[first + k] + 2 * at + 16 * v), floats(weights[i][first + k])); });
        });
    }
    each([&](int i, int v) INLINED { store(sums + i * size + at + 8 * v, some[i][v]); });
    block.upcoming.values = upcoming;
}

template <int N> void attend_few_at(int query, FewQueries & block, const float * mask, const float * queries, const RunningSoftmax & softmax) {
    float scores[N][FEW_QUERIES_BLOCK];
    Floats factors[N];
    unrolled<N * FEW_QUERIES_BLOCK / 8>([&](const int i) INLINED { store(&scores[i % N][i / N * 8], floats(0)); });
    score_few<N>(block, queries + query * block.key_size, scores);
    for (int i = 0; i < N; ++i) {
        factors[i] = weigh_few(scores[i], mask, softmax.largest[query + i], softmax.totals[query + i]);
    }
    float * sums = softmax.sums + query * block.value_size;
    int at = 0;
    for (; at + 64 / N <= block.value_size; at += 64 / N) {
        add_values_few<N, 8 / N>(block, scores, factors, at, sums);
    }
    for (; at < block.value_size; at += 16) {
        add_values_few<N, 2>(block, scores, factors, at, sums);
    }
}

void attend_few(const KvHead & head, const int32_t * cells, const float * mask, int n_cells, const float * queries, int n_queries, const RunningSoftmax & softmax, Upcoming upcoming) {
    FewQueries block;
    for (int cell = 0; cell < FEW_QUERIES_BLOCK; ++cell) {
        block.keys[cell] = head.keys + cells[cell] * head.key_stride;
        block.values[cell] = head.values + cells[cell] * head.value_stride;
    }
    block.n_cells = n_cells;
    block.key_size = head.key_size;
    block.value_size = head.value_size;
    block.upcoming = upcoming;
    block.prefetch_step = 64 / (n_queries / 4 + n_queries / 2 % 2 + n_queries % 2);
    int query = 0;
    for (; query + 4 <= n_queries; query += 4) {
        attend_few_at<4>(query, block, mask, queries, softmax);
    }
    if (n_queries & 2) {
        attend_few_at<2>(query, block, mask, queries, softmax);
    }
    if (n_queries & 1) {
        attend_few_at<1>(n_queries - 1, block, mask, queries, softmax);
    }
}

// Many queries: a vector is eight queries, so the softmax needs no sum across lanes.

constexpr int PANEL = 6; // with a tile's two vectors, it fills the registers
static_assert(QUERY_TILE == 16 && MANY_QUERIES_BLOCK % PANEL == 0);

// out[i][query] = factors[query] * out[i][query] + the sum over steps of scalars[i * row_stride + step * step_stride] * tile[step][query].
// Without factors, `out` is only written.
template <int N> INLINE void multiply_panel(const float * scalars, int row_stride, int step_stride, const float * tile, int n_steps, const Floats * factors, float * out) {
    Floats sums[2 * N];
    unrolled<2 * N>([&](const int k) INLINED { sums[k] = factors ? load_floats(out + 8 * k) * factors[k % 2] : floats(0); });
    for (const float * end = tile + n_steps * QUERY_TILE; tile < end; tile += QUERY_TILE, scalars += step_stride) {
        const Floats halves[2] = { load_floats(tile), load_floats(tile + 8) };
        unrolled<2 * N>([&](const int k) INLINED { sums[k] = fmadd(sums[k], floats(scalars[k / 2 * row_stride]), halves[k % 2]); });
    }
    unrolled<2 * N>([&](const int k) INLINED { store(out + 8 * k, sums[k]); });
}

INLINE void widen_rows(const char * rows, size_t stride, const int32_t * cells, int n_cells, int size, float * out) {
    for (int cell = 0; cell < n_cells || cell % PANEL != 0; ++cell, out += size + FLOAT_KERNEL_STEP) {
        const char * row = rows + cells[cell < n_cells ? cell : 0] * stride;
        for (int at = 0; at < size; at += 8) {
            store(out + at, load_halves_as_floats(row + 2 * at));
        }
    }
}

// As weigh_few, for eight queries of a tile.
INLINE Floats weigh_many(float * scores, const float * mask, int n_cells, float * largest, float * totals) {
    const Floats before = load_floats(largest);
    Floats most = before, weights = floats(0);
    for (int at = 0; at < n_cells * QUERY_TILE; at += QUERY_TILE) {
        Floats score = load_floats(scores + at);
        if (mask) {
            store(scores + at, score = score + load_floats(mask + at));
        }
        most = maximum(most, score);
    }
    for (int at = 0; at < n_cells * QUERY_TILE; at += QUERY_TILE) {
        const Floats weight = exponential(load_floats(scores + at) - most);
        store(scores + at, weight);
        weights = weights + weight;
    }
    const Floats factor = exponential(before - most);
    store(largest, most);
    store(totals, fmadd(weights, load_floats(totals), factor));
    return factor;
}

void attend_many(const KvHead & head, const int32_t * cells, const float * mask, int n_cells, const float * queries, int n_tiles, const RunningSoftmax & softmax, float * widened_block) {
    const int key_size = head.key_size, value_size = head.value_size, key_stride = key_size + FLOAT_KERNEL_STEP, value_stride = value_size + FLOAT_KERNEL_STEP;
    float * keys = widened_block, * values = keys + MANY_QUERIES_BLOCK * key_stride;
    widen_rows(head.keys, head.key_stride, cells, n_cells, key_size, keys);
    widen_rows(head.values, head.value_stride, cells, n_cells, value_size, values);
    for (int query = 0; query < n_tiles * QUERY_TILE; query += QUERY_TILE) {
        alignas(64) float scores[MANY_QUERIES_BLOCK * QUERY_TILE];
        for (int cell = 0; cell < n_cells; cell += PANEL) {
            multiply_panel<PANEL>(keys + cell * key_stride, key_stride, 1, queries + query * key_size, key_size, nullptr, scores + cell * QUERY_TILE);
        }
        Floats factors[2];
        for (int half = 0; half < 2; ++half) {
            const int eight = query + 8 * half;
            factors[half] = weigh_many(scores + 8 * half, mask ? mask + query * MANY_QUERIES_BLOCK + 8 * half : nullptr, n_cells, softmax.largest + eight, softmax.totals + eight);
        }
        float * sums = softmax.sums + query * value_size;
        int at = 0;
        for (; value_size - at > 8 || value_size - at == PANEL; at += PANEL) { // leaves 0, 4 or 8
            multiply_panel<PANEL>(values + at, 1, value_stride, scores, n_cells, factors, sums + at * QUERY_TILE);
        }
        for (; at < value_size; at += 4) {
            multiply_panel<4>(values + at, 1, value_stride, scores, n_cells, factors, sums + at * QUERY_TILE);
        }
    }
}

void to_tile(const float * const * rows, int size, float factor, float * tile) {
    for (int query = 0; query < QUERY_TILE; query += 8) {
        for (int at = 0; at < size; at += 8) {
            Vec square[8];
            unrolled<8>([&](const int i) INLINED { square[i] = as_bits(load_floats(rows[query + i] + at) * floats(factor)); });
            transpose(square);
            unrolled<8>([&](const int i) INLINED { store(tile + (at + i) * QUERY_TILE + query, as_floats(square[i])); });
        }
    }
}

void from_tile(const float * tile, int size, const float * factors, float * const * rows) {
    for (int query = 0; query < QUERY_TILE; query += 8) {
        for (int at = 0; at < size; at += 8) {
            Vec square[8];
            unrolled<8>([&](const int i) INLINED { square[i] = as_bits(load_floats(tile + (at + i) * QUERY_TILE + query) * load_floats(factors + query)); });
            transpose(square);
            unrolled<8>([&](const int i) INLINED { store(rows[query + i] + at, as_floats(square[i])); });
        }
    }
}

void add_mask(const uint16_t * mask, int n_cells, uint16_t * n_seeing, uint16_t * any_bits) {
    for (int i = 0; i < n_cells; ++i) {
        n_seeing[i] = uint16_t(n_seeing[i] + (mask[i] != HIDDEN));
        any_bits[i] |= mask[i];
    }
}

} // namespace
} // namespace lh
