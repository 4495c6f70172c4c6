// The inner loops of attention, Gated DeltaNet, its convolution and the experts' activation.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lh {

// The sizes of heads, and a convolution's channels, are multiples of this.
constexpr int FLOAT_KERNEL_STEP = 16;

// One head of an F16 KV cache.
struct KvHead {
    const char * keys, * values;
    size_t key_stride, value_stride; // from cell to cell
    int key_size, value_size;
};

// Memory to prefetch, in order, for as many bytes as are read meanwhile. A head's rows lie too far apart for the hardware to do it.
struct Upcoming {
    const char * keys, * values;
};

// A softmax-weighted sum of values that takes its keys a block at a time. For each query: the largest score so far,
// the total of exp(score - largest), and the values summed with those weights.
struct RunningSoftmax {
    float * largest, * totals, * sums;
};

constexpr uint16_t HIDDEN = 0xfc00; // -inf in an F16 mask
constexpr float NO_SCORE = -1e30f; // finite, so that two of them can be subtracted

constexpr int FEW_QUERIES_BLOCK = 32, MANY_QUERIES_BLOCK = 48; // cells
constexpr int QUERY_TILE = 16;

// Floats for a block's keys and values, with rows that fall in different sets of the cache.
constexpr size_t widened_block_size(int key_size, int value_size) {
    return size_t(MANY_QUERIES_BLOCK) * (key_size + value_size + 2 * FLOAT_KERNEL_STEP);
}

// One token's update of some rows of a head's state.
struct DeltaStep {
    const float * q, * k, * v;
    float decay, beta;
    const float * state;
    float * new_state; // may be `state`
    float * out;
};

constexpr int CONVOLUTION_TAPS = 4, MAX_CONVOLUTION_CHANNELS = 1024;

struct FloatKernels {
    // One token's queries that share a head, as queries[query][key_size] and sums[query][value_size].
    // `cells` and `mask` fill a whole block, with -inf past the first n_cells.
    void (*attend_few)(const KvHead & head, const int32_t * cells, const float * mask, int n_cells, const float * queries, int n_queries, const RunningSoftmax & softmax, Upcoming upcoming);
    // Tiles of queries, as queries[tile][key_size][QUERY_TILE], sums[tile][value_size][QUERY_TILE] and
    // mask[tile][MANY_QUERIES_BLOCK][QUERY_TILE]. `mask` is null where it would be all 0.
    void (*attend_many)(const KvHead & head, const int32_t * cells, const float * mask, int n_cells, const float * queries, int n_tiles, const RunningSoftmax & softmax, float * widened_block);
    // Into a tile from QUERY_TILE rows of `size` floats, and back with a factor for each row.
    void (*to_tile)(const float * const * rows, int size, float factor, float * tile);
    void (*from_tile)(const float * tile, int size, const float * factors, float * const * rows);
    // Adds a token's mask to a count of the tokens that see each cell, and to the union of the masks' bits.
    void (*add_mask)(const uint16_t * mask, int n_cells, uint16_t * n_seeing, uint16_t * any_bits);
    // Each row is of `size` floats, and belongs to one element of v and of the output.
    void (*delta_rule)(const DeltaStep & step, int size, int n_rows);
    // out[t][c] = sum of weights[c][tap] * in[t + tap][c], with rows of `stride` floats.
    void (*convolve)(const float * in, const float * weights, float * out, int64_t stride, int n_channels, int64_t n_tokens, bool then_silu);
    // out = silu(gate) * up, for a multiple of FLOAT_KERNEL_STEP.
    void (*gated_silu)(const float * gate, const float * up, float * out, int64_t n);
};

} // namespace lh
