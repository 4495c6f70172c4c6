#include "memory/pinning.hpp"

#include "base/log.hpp"
#include "ggml-alloc.h"
#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "llama-model-loader.h"
#include "llama-model.h"
#include "memory/lazy_tensors.hpp"
#include "memory/pages.hpp"
#include "options/options.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>

#ifndef _WIN32
#include <sys/mman.h>
#endif

namespace lh {

namespace {

using Tensors = std::vector<ggml_tensor *>;

constexpr size_t MIB = 1 << 20;

bool pins(ggml_backend_buffer_type_t buft) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(buft);
    return device && buft == ggml_backend_dev_host_buffer_type(device);
}

// Its name is "blk.<layer>.<part>".
int layer_of(const ggml_tensor * matrix) {
    return std::atoi(matrix->name + sizeof("blk.") - 1);
}

size_t size_of(const Tensors & tensors) {
    size_t size = 0;
    for (const ggml_tensor * tensor : tensors) {
        size += ggml_nbytes(tensor);
    }
    return size;
}

std::map<int, Tensors> experts_by_layer(ggml_context * ctx) {
    std::map<int, Tensors> layers;
    for (ggml_tensor * tensor = ggml_get_first_tensor(ctx); tensor; tensor = ggml_get_next_tensor(ctx, tensor)) {
        if (is_expert_matrix(tensor)) {
            layers[layer_of(tensor)].push_back(tensor);
        }
    }
    return layers;
}

Tensors unallocated(ggml_context * ctx) {
    Tensors tensors;
    for (ggml_tensor * tensor = ggml_get_first_tensor(ctx); tensor; tensor = ggml_get_next_tensor(ctx, tensor)) {
        if (!tensor->data) {
            tensors.push_back(tensor);
        }
    }
    return tensors;
}

// The pinned experts of the other layers, and all of this one's.
size_t pinned_with_layer(const llama_model_loader & loader, int layer, ggml_backend_buffer_type_t buft) {
    size_t size = 0;
    for (const auto & [name, weight] : loader.weights_map) {
        size += is_expert_matrix(weight.tensor) && layer_of(weight.tensor) == layer ? ggml_nbytes(weight.tensor) : 0;
    }
    if (const auto pinned = loader.ctx_map.find({ buft, /* lazy */ false }); pinned != loader.ctx_map.end()) {
        for (const auto & [other, matrices] : experts_by_layer(pinned->second.get())) {
            size += other == layer ? 0 : size_of(matrices);
        }
    }
    return size;
}

ggml_backend_buffer_t join(std::vector<ggml_backend_buffer_ptr> parts) {
    if (std::find(parts.begin(), parts.end(), nullptr) != parts.end()) {
        return nullptr;
    }
    std::vector<ggml_backend_buffer_t> buffers;
    for (ggml_backend_buffer_ptr & part : parts) {
        buffers.push_back(part.release());
    }
    return ggml_backend_multi_buffer_alloc_buffer(buffers.data(), buffers.size());
}

void page_in(const ggml_tensor * tensor, llama_mlocks * locks) {
    const size_t page = page_size(), lead = uintptr_t(tensor->data) % page, size = lead + ggml_nbytes(tensor);
    char * start = static_cast<char *>(tensor->data) - lead;
#ifndef _WIN32 // llama.cpp has turned a lazy tensor's read-ahead off
    posix_madvise(start, size, POSIX_MADV_NORMAL);
#endif
    llama_prefetch({ { start, size } });
    for (size_t offset = 0; offset < size; offset += page) {
        [[maybe_unused]] const char touched = static_cast<const volatile char *>(start)[offset];
    }
    if (locks) {
        llama_mlock & lock = *locks->emplace_back(std::make_unique<llama_mlock>());
        lock.init(start);
        lock.grow_to(size);
    }
}

} // namespace

bool leave_unpinned(llama_model_loader & loader, const ggml_tensor * tensor, ggml_backend_buffer_type_t buft) {
    const lh_options options = options_of(loader);
    const bool limited = options.moe_pinned_mib >= 0 && options.moe_ram_mib == 0;
    return limited && pins(buft) && is_expert_matrix(tensor) &&
           pinned_with_layer(loader, layer_of(tensor), buft) > bytes_of_mib(options.moe_pinned_mib) && make_lazy(loader, tensor);
}

// A backend that is refused pinned memory gives ordinary memory without a word, in a buffer of another type.
ggml_backend_buffer_t allocate_weights(ggml_context * ctx, ggml_backend_buffer_type_t buft) {
    std::map<int, Tensors> layers = experts_by_layer(ctx);
    if (!pins(buft) || layers.empty()) {
        return ggml_backend_alloc_ctx_tensors_from_buft(ctx, buft);
    }
    // Held back for the context, whose small pinned buffers matter to every token.
    const size_t reserved = std::clamp(size_of(unallocated(ctx)) / 16, 64 * MIB, 1024 * MIB);
    const ggml_backend_buffer_ptr reserve(ggml_backend_buft_alloc_buffer(buft, reserved));
    bool refused = !reserve || ggml_backend_buffer_get_type(reserve.get()) != buft;

    std::vector<ggml_backend_buffer_ptr> parts;
    const auto allocate = [&](Tensors & tensors) {
        parts.emplace_back(ggml_backend_buft_alloc_buffer_n(refused ? ggml_backend_cpu_buffer_type() : buft, tensors.data(), int(tensors.size())));
        refused = !parts.back() || std::any_of(tensors.begin(), tensors.end(), [&](const ggml_tensor * tensor) {
            return ggml_backend_buffer_get_type(tensor->buffer) != buft;
        });
    };
    size_t n_pinned = 0;
    for (auto & [layer, matrices] : layers) {
        allocate(matrices);
        n_pinned += refused ? 0 : 1;
    }
    if (Tensors others = unallocated(ctx); !others.empty()) {
        allocate(others);
    }
    ggml_backend_buffer_t buffer = join(std::move(parts));
    if (buffer && n_pinned < layers.size()) {
        warn(format("%s refused pinned host memory for the experts of %zu of %zu layers, so prompts will be slower",
                    ggml_backend_dev_name(ggml_backend_buft_get_device(buft)), layers.size() - n_pinned, layers.size()));
    }
    return buffer;
}

void page_in_unpinned_experts(const llama_model & model, const llama_model_loader & loader, llama_mlocks * locks) {
    for (const auto & [name, tensor] : model.tensors_by_name) {
        if (is_expert_matrix(tensor) && loader.lazy.has(tensor)) {
            page_in(tensor, locks);
        }
    }
}

} // namespace lh
