#include "disk/experts_on_disk.hpp"

#include "base/per_model.hpp"
#include "ggml-impl.h"
#include "llama-model-loader.h"
#include "llama-model.h"
#include "memory/lazy_tensors.hpp"
#include "options/options.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>

namespace lh {

namespace {

PerModel<ExpertsOnDisk> known;

// No process has this address. It is not null, as ggml would then give the tensor memory.
void * const UNMAPPED = reinterpret_cast<void *>(uintptr_t(1) << (8 * sizeof(void *) - 2));

} // namespace

struct ExpertsOnDisk::Mappings {
    std::mutex mutex;
    std::vector<ggml_tensor *> unmapped;
    std::map<int, llama_file> files; // they stay open, as a path may come to name another file
    std::map<int, llama_mmap> views;
};

ExpertsOnDisk::ExpertsOnDisk(const llama_model_loader & loader) : ram_bytes(bytes_of_mib(options_of(loader).moe_ram_mib)), mappings_(std::make_unique<Mappings>()) {
    for (const auto & [key, ctx] : loader.ctx_map) {
        for (ggml_tensor * tensor = ggml_get_first_tensor(ctx.get()); key.lazy && tensor; tensor = ggml_get_next_tensor(ctx.get(), tensor)) {
            if (is_expert_matrix(tensor)) {
                const auto & weight = loader.require_weight(tensor->name);
                matrices[tensor] = { weight.idx, weight.offs };
            }
        }
    }
    for (const std::string & path : loader.paths) {
        paths.push_back(std::filesystem::absolute(std::filesystem::u8path(path)).u8string());
    }
}

ExpertsOnDisk::~ExpertsOnDisk() = default;

void ExpertsOnDisk::unmap(const llama_model & model, llama_model_loader & loader) {
    if (loader.use_mmap) {
        return;
    }
    std::set<int> needed;
    for (const auto & [name, tensor] : model.tensors_by_name) {
        if (loader.lazy.has(tensor) && !matrices.count(tensor)) {
            needed.insert(loader.require_weight(tensor->name).idx);
        }
    }
    for (const auto & [name, tensor] : model.tensors_by_name) {
        if (const auto found = matrices.find(tensor); found != matrices.end() && !needed.count(found->second.file)) {
            const int file = found->second.file;
            mappings_->files.try_emplace(file, paths[file].c_str(), "rb");
            mappings_->unmapped.push_back(tensor);
            tensor->data = UNMAPPED;
            loader.mappings[file].reset();
        }
    }
}

void ExpertsOnDisk::map() {
    std::lock_guard lock(mappings_->mutex);
    for (ggml_tensor * tensor : mappings_->unmapped) {
        const Place & place = matrices.at(tensor);
        const llama_mmap & view = mappings_->views.try_emplace(place.file, &mappings_->files.at(place.file), /* prefetch */ size_t(0)).first->second;
        tensor->data = static_cast<char *>(view.addr()) + place.offset;
    }
    mappings_->unmapped.clear();
}

void ExpertsOnDisk::map_for(ggml_cgraph * graph) {
    const auto is_matrix = [&](const ggml_tensor * tensor) { return matrices.count(tensor) > 0; };
    // The last layer is empty in a batch that wants no logits.
    const auto reads_one = [&](const ggml_tensor * node) { return !ggml_is_empty(node) && std::any_of(node->src, node->src + GGML_MAX_SRC, is_matrix); };
    if (std::none_of(graph->nodes, graph->nodes + graph->n_nodes, reads_one)) {
        return;
    }
    map();
    for (int i = 0; i < graph->n_nodes; ++i) { // a view took its address when it was made
        if (ggml_tensor * node = graph->nodes[i]; is_matrix(node->view_src)) {
            node->data = static_cast<char *>(node->view_src->data) + node->view_offs;
        }
    }
}

bool leave_on_disk(llama_model_loader & loader, const llama_hparams & hparams, const LLM_TN_IMPL & name, const ggml_tensor * tensor, ggml_backend_buffer_type_t buft) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(buft);
    const bool for_the_cpu = ggml_backend_buft_is_host(buft) || (device && ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU);
    const bool in_mtp_block = name.bid >= int(hparams.n_layer()); // which runs in a context of its own
    return options_of(loader).moe_ram_mib > 0 && for_the_cpu && !in_mtp_block && is_expert_matrix(tensor) && make_lazy(loader, tensor);
}

std::shared_ptr<ExpertsOnDisk> note_experts_on_disk(const llama_model & model, const llama_model_loader & loader) {
    const auto experts = std::make_shared<ExpertsOnDisk>(loader);
    return experts->ram_bytes && !experts->matrices.empty() ? known.add(model, experts) : nullptr;
}

std::shared_ptr<ExpertsOnDisk> experts_on_disk(const llama_model & model) {
    return known.find(model);
}

} // namespace lh
