#include "cpu/interleaved_weights.hpp"

#include "cpu/kernel_choice.hpp"
#include "llama-impl.h"
#include "llama-model-loader.h"
#include "llama-model.h"
#include "memory/pages.hpp"
#include "options/options.hpp"

#include <algorithm>
#include <stdexcept>

namespace lh {

namespace {

constexpr size_t CHUNK_BYTES = 4 << 20; // that are in RAM twice at a time

// Releasing any other memory would erase it.
bool is_mapped(const ggml_tensor * tensor, const llama_model_loader & loader) {
    const auto * weight = loader.get_weight(tensor->name);
    return weight && !loader.lazy.has(tensor) && tensor->data == static_cast<const char *>(loader.mappings[weight->idx]->addr()) + weight->offs;
}

// Not a table whose rows are looked up, which would bring its pages back.
bool is_dense_matrix(const ggml_tensor * tensor) {
    return ggml_is_matrix(tensor) && tensor->ne[1] % INTERLEAVED_ROWS == 0 && !std::strstr(tensor->name, "emb");
}

size_t size_of_copy(const ggml_tensor * weights) {
    return GGML_PAD(ggml_nbytes(weights), sizeof(CacheLine));
}

void make_copy(ggml_tensor * weights, const RowKernel & kernel, char * copy) {
    const size_t stride = weights->nb[1];
    const int64_t chunk_rows = GGML_PAD(CHUNK_BYTES / stride + 1, INTERLEAVED_ROWS);
    for (int64_t row = 0; row < weights->ne[1]; row += chunk_rows) {
        const Rows rows = { weights->type, static_cast<const char *>(weights->data) + row * stride, stride, std::min(chunk_rows, weights->ne[1] - row), weights->ne[0] };
        kernel.interleave(rows, copy + row * stride);
        release_mapped_pages(rows.data, rows.count * stride);
    }
    set_interleaved_copy(weights, copy);
}

} // namespace

std::shared_ptr<void> interleave_weights(const llama_model & model, const llama_model_loader & loader) {
    const bool may_exceed_ram = model.hparams.n_expert == 0 || options_of(loader).moe_ram_mib > 0;
    if (!loader.use_mmap || may_exceed_ram || !model.devices.empty()) { // a GPU reads the host's weights for prompts
        return nullptr;
    }
    const InstructionSet set = chosen_instruction_set();
    std::vector<ggml_tensor *> matrices;
    size_t size = 0;
    for (const auto & [name, tensor] : model.tensors_by_name) {
        if (set.own(tensor->type).interleave && is_dense_matrix(tensor) && is_mapped(tensor, loader)) {
            matrices.push_back(tensor);
            size += size_of_copy(tensor);
        }
    }
    if (matrices.empty()) {
        return nullptr;
    }
    HugePages memory = allocate_huge_pages(size);
    if (!memory) {
        throw std::runtime_error("cannot allocate " + std::to_string(size >> 20) + " MiB of RAM for the dense weights");
    }
    char * copy = memory.get();
    for (ggml_tensor * weights : matrices) {
        make_copy(weights, set.own(weights->type), copy);
        copy += size_of_copy(weights);
    }
    LLAMA_LOG_INFO("%s: %zu matrices, %.2f MiB\n", __func__, matrices.size(), size / 1024.0 / 1024.0);
    return memory;
}

} // namespace lh
