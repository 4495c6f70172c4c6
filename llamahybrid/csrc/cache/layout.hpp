// Works out which layers are cached, on which device, and how many slots the budget buys.
#pragma once

#include "ggml-backend.h"
#include "policy/policy.hpp"

struct llama_model;

namespace lh {

struct Gpu {
    ggml_backend_t backend;
    ggml_backend_buffer_type_t buft;
};

struct LayerLayout {
    int pool = -1;                    // -1 where not cached
    std::vector<ggml_tensor *> parts; // the expert matrices, in host memory
    std::vector<ggml_tensor *> biases_and_scales; // wherever they are
};

struct Layout {
    int n_expert = 0;
    int n_used = 0;
    std::vector<Gpu> gpus;
    std::vector<Pool> pools;
    std::vector<int> gpu_of_pool;
    std::vector<LayerLayout> layers;

    // After a pool's slots come one zero slot for each position, as an id may not repeat within
    // a token, and one more, because CUDA's quantised matmul reads past the last expert.
    int n_addressable_slots(int pool) const { return pools[pool].n_slots + n_used; }
    int n_allocated_slots(int pool) const { return n_addressable_slots(pool) + 1; }
    size_t operand_pack_bytes(int layer) const; // see operand_pack.hpp
    // With fewer, a pool would leave too much of a prompt to the CPU.
    int n_slots_for_prefill() const { return (n_expert + 1) / 2; }
    int gpu_of_layer(int layer) const { return gpu_of_pool[layers[layer].pool]; }
    const std::vector<ggml_tensor *> & parts_of(int pool) const { return layers[pools[pool].layers[0]].parts; }
    int n_own_slots(int pool) const { return pools[pool].n_slots - pools[pool].n_shared_slots; }
    int largest_pool(int gpu) const; // by its own slots; -1 if the GPU has none
    bool is_overread(int pool) const;
};

// Whether a GPU's kernels read past the end of such a matrix, into the next slot. That slot may then hold no stray bytes.
bool is_overread(const ggml_tensor * experts);

// Throws, saying why, when the cache cannot work. A dry run may get a layout without pools.
Layout plan_layout(const llama_model & model, std::vector<Gpu> gpus, size_t budget);

} // namespace lh
