#include "cache/layout.hpp"

#include "base/log.hpp"
#include "cache/expert_layer.hpp"
#include "llama-model.h"

#include <algorithm>
#include <stdexcept>

namespace lh {

namespace {

constexpr size_t MIB = 1024 * 1024;
constexpr double MAX_PREFILL_SHARE = 0.6; // of the slots, that may be placed for the sake of prompts

std::vector<ggml_tensor *> present(std::vector<ggml_tensor *> tensors) {
    tensors.erase(std::remove(tensors.begin(), tensors.end(), nullptr), tensors.end());
    return tensors;
}

bool repacked(const ggml_tensor * tensor) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(tensor->buffer));
    return !in_host_memory(tensor) && device && ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
}

bool same_layout(const std::vector<ggml_tensor *> & a, const std::vector<ggml_tensor *> & b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const ggml_tensor * x, const ggml_tensor * y) {
        return x->type == y->type && ggml_are_same_shape(x, y);
    });
}

int gpu_that_runs(const Layout & layout, ggml_backend_dev_t device) {
    for (size_t gpu = 0; gpu < layout.gpus.size(); ++gpu) {
        if (ggml_backend_get_device(layout.gpus[gpu].backend) == device) {
            return int(gpu);
        }
    }
    return -1;
}

bool can_join(const Layout & layout, const Pool & pool, const std::vector<ggml_tensor *> & parts) {
    // CUDA's kernels find an expert by an int, which counts blocks or, without quantisation, values.
    const size_t most_slots = (pool.layers.size() + 1) * layout.n_expert + layout.n_used + 1;
    const auto overflows = [&](const ggml_tensor * part) { return most_slots * (part->nb[2] / part->nb[0]) > INT32_MAX; };
    return same_layout(layout.layers[pool.layers[0]].parts, parts) && std::none_of(parts.begin(), parts.end(), overflows);
}

void join_pool(Layout & layout, int layer, int gpu) {
    LayerLayout & joining = layout.layers[layer];
    size_t pool = 0;
    while (pool < layout.pools.size() && !(layout.gpu_of_pool[pool] == gpu && can_join(layout, layout.pools[pool], joining.parts))) {
        ++pool;
    }
    if (pool == layout.pools.size()) {
        layout.gpu_of_pool.push_back(gpu);
        Pool & added = layout.pools.emplace_back();
        for (const ggml_tensor * part : joining.parts) {
            added.expert_bytes += part->nb[2];
        }
    }
    layout.pools[pool].layers.push_back(layer);
    joining.pool = int(pool);
}

void add_layer(Layout & layout, const llama_model & model, int layer) {
    const llama_layer & from = model.layers[layer];
    const auto parts = present({ from.ffn_gate_up_exps, from.ffn_gate_exps, from.ffn_up_exps, from.ffn_down_exps });
    const int gpu = gpu_that_runs(layout, model.dev_layer(layer));
    if (gpu >= 0 && std::any_of(parts.begin(), parts.end(), repacked)) {
        throw std::runtime_error("the experts of layer " + std::to_string(layer) +
                                 " were repacked for the CPU and cannot be cached; load the model with use_extra_bufts off");
    }
    if (std::none_of(parts.begin(), parts.end(), in_host_memory)) {
        return;
    }
    const char * obstacle = gpu < 0 ? "it does not run on a GPU (raise n_gpu_layers)" :
        !std::all_of(parts.begin(), parts.end(), in_host_memory) ? "only some of its expert tensors are in host memory" :
        parts[0]->ne[2] != layout.n_expert ? "it has a different number of experts" : nullptr;
    if (obstacle) {
        if (!model.no_alloc()) {
            warn("layer " + std::to_string(layer) + " is not cached: " + obstacle);
        }
        return;
    }
    std::vector<ggml_tensor *> biases_and_scales = { from.ffn_gate_up_exps_b, from.ffn_gate_exps_b, from.ffn_up_exps_b, from.ffn_down_exps_b };
    for (const ggml_tensor * part : parts) {
        biases_and_scales.push_back(model.get_w_scale(part));
    }
    layout.layers[layer] = { -1, parts, present(biases_and_scales) };
    join_pool(layout, layer, gpu);
}

// Everything on the devices but the slots that hold experts.
size_t overhead(const Layout & layout) {
    size_t bytes = 0;
    for (size_t pool = 0; pool < layout.pools.size(); ++pool) {
        const size_t alignment = ggml_backend_buft_get_alignment(layout.gpus[layout.gpu_of_pool[pool]].buft);
        const Pool & of = layout.pools[pool];
        bytes += of.expert_bytes * (layout.n_allocated_slots(int(pool)) - of.n_slots);
        for (const ggml_tensor * part : layout.layers[of.layers[0]].parts) {
            bytes += alignment + ggml_row_size(part->type, 512); // backends pad the last row
        }
        for (int layer : of.layers) {
            bytes += layout.operand_pack_bytes(layer);
            for (const ggml_tensor * tensor : layout.layers[layer].biases_and_scales) {
                bytes += GGML_PAD(ggml_nbytes(tensor), alignment);
            }
        }
    }
    for (const Gpu & gpu : layout.gpus) {
        bytes += layout.layers.size() * layout.n_expert * layout.n_used * sizeof(int32_t); // the slot map
        bytes += ggml_backend_buft_get_alignment(gpu.buft);
    }
    return bytes;
}

// Gives each pool one token's experts and this share of the others, but no fewer than `least`. Returns their bytes.
size_t set_slots(Layout & layout, double share, int least) {
    size_t bytes = 0;
    for (Pool & pool : layout.pools) {
        pool.n_slots = std::max(least, layout.n_used + int(share * double(pool.layers.size() * layout.n_expert - layout.n_used)));
        bytes += pool.n_slots * pool.expert_bytes;
    }
    return bytes;
}

// A real file has a few layers of other types, whose small pools would have too few slots for prefill offload. Their
// batches would need llama.cpp's staging buffer, which takes more VRAM than raising those pools does.
void share_out(Layout & layout, size_t budget) {
    const size_t fixed = overhead(layout), needed = fixed + set_slots(layout, 0, 0);
    if (budget < needed) {
        throw std::runtime_error("a hybrid cache of " + std::to_string(budget / MIB) + " MiB cannot hold the experts of one token; it needs at least " +
                                 std::to_string((needed + MIB - 1) / MIB) + " MiB");
    }
    const size_t room = budget - fixed;
    const int least = double(set_slots(layout, 0, layout.n_slots_for_prefill())) <= MAX_PREFILL_SHARE * double(room) ? layout.n_slots_for_prefill() : 0;
    double share = 0;
    for (double step = 1; step > 1e-9; step /= 2) {
        share += share + step <= 1 && set_slots(layout, share + step, least) <= room ? step : 0;
    }
    set_slots(layout, share, least);
}

} // namespace

Layout plan_layout(const llama_model & model, std::vector<Gpu> gpus, size_t budget) {
    Layout layout;
    layout.n_expert = int(model.hparams.n_expert);
    layout.n_used = int(model.hparams.n_expert_used_max());
    layout.gpus = std::move(gpus);
    layout.layers.resize(model.hparams.n_layer_all);
    if (layout.n_expert == 0) {
        throw std::runtime_error("the hybrid cache needs a mixture-of-experts model, and this one is dense");
    }
    if (layout.gpus.empty()) {
        throw std::runtime_error("the hybrid cache needs a GPU, and none was found");
    }
    if (model.split_mode() == LLAMA_SPLIT_MODE_TENSOR) {
        throw std::runtime_error("the hybrid cache does not work with tensor parallelism; split the model by layer");
    }
    // MTP blocks come after these, and run in a context of their own.
    for (uint32_t layer = 0; layer < model.hparams.n_layer(); ++layer) {
        add_layer(layout, model, int(layer));
    }
    if (!layout.pools.empty()) {
        share_out(layout, budget);
    } else if (!model.no_alloc()) {
        throw std::runtime_error("the hybrid cache has nothing to hold: it needs layers that run on a GPU (n_gpu_layers, -ngl) "
                                 "with their experts in host memory (n_cpu_moe, --n-cpu-moe)");
    }
    return layout;
}

int Layout::largest_pool(int gpu) const {
    const auto size = [&](int pool) { return n_own_slots(pool) * pools[pool].expert_bytes; };
    int largest = -1;
    for (int pool = 0; pool < int(pools.size()); ++pool) {
        if (gpu_of_pool[pool] == gpu && (largest < 0 || size(pool) > size(largest))) {
            largest = pool;
        }
    }
    return largest;
}

bool Layout::is_overread(int pool) const {
    return std::any_of(parts_of(pool).begin(), parts_of(pool).end(), lh::is_overread);
}

bool is_overread(const ggml_tensor * experts) {
    constexpr int64_t CUDA_ROW_PADDING = 512;
    return ggml_is_quantized(experts->type) && experts->ne[0] % CUDA_ROW_PADDING != 0;
}

// The ids are a view of all the experts, sorted.
size_t Layout::operand_pack_bytes(int layer) const {
    constexpr size_t MAX_TOKENS = 8; // beyond these, two more copies do not show
    const size_t alignment = ggml_backend_buft_get_alignment(gpus[gpu_of_layer(layer)].buft);
    size_t bytes = 0;
    for (size_t width : { size_t(layers[layer].parts[0]->ne[0]), size_t(n_expert), size_t(n_used) }) {
        bytes += GGML_PAD(MAX_TOKENS * width * sizeof(float), alignment);
    }
    return bytes;
}

} // namespace lh
