// ggml-cuda groups a batch's tokens by the router's own ids, exactly as it does without a cache (see
// routing_hint.hpp). One small kernel then points each group at the slot that holds its expert.
#pragma once

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/mmid.cuh"
#include "graph/routing_hint.hpp"

namespace lh {

constexpr int GROUPS_PER_BLOCK = 128;

// Any of a group's entries, token * n_used + position, gives its slot: all the zero slots are alike.
static __global__ void point_tiles(ggml_cuda_mm_id_tile_spec * tiles, int n_tiles, const int32_t * entries, const int32_t * slots) {
    const int tile = blockIdx.x * blockDim.x + threadIdx.x;
    if (tile < n_tiles && tiles[tile].col_low < tiles[tile].col_high) {
        tiles[tile].expert = slots[entries[tiles[tile].col_low]];
    }
}

// A pair is its expert, the number of its entries, and those.
static __global__ void point_pairs(int * pairs, int n_pairs, int pair_size, const int32_t * slots) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < n_pairs && pairs[index * pair_size + 1] > 0) {
        pairs[index * pair_size] = slots[pairs[index * pair_size + 2]];
    }
}

static inline void point_tiles_at_slots(ggml_cuda_mm_id_tile_spec * tiles, int n_tiles, const int32_t * entries, const ggml_tensor * ids, cudaStream_t stream) {
    if (has_routing_hint(ids)) {
        const int n_blocks = (n_tiles + GROUPS_PER_BLOCK - 1) / GROUPS_PER_BLOCK;
        point_tiles<<<n_blocks, GROUPS_PER_BLOCK, 0, stream>>>(tiles, n_tiles, entries, static_cast<const int32_t *>(ids->data));
    }
}

static inline void point_pairs_at_slots(int * pairs, int n_pairs, int pair_size, const ggml_tensor * ids, cudaStream_t stream) {
    if (has_routing_hint(ids)) {
        const int n_blocks = (n_pairs + GROUPS_PER_BLOCK - 1) / GROUPS_PER_BLOCK;
        point_pairs<<<n_blocks, GROUPS_PER_BLOCK, 0, stream>>>(pairs, n_pairs, pair_size, static_cast<const int32_t *>(ids->data));
    }
}

} // namespace lh
