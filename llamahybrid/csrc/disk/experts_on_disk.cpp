#include "experts_on_disk.hpp"

#include "llama-model-loader.h"

#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <utility>

namespace lh {

namespace {

std::mutex known_mutex;
std::map<const llama_model *, std::weak_ptr<const ExpertsOnDisk>> known;

size_t ram_bytes(const llama_model_loader & loader) {
    const auto found = loader.kv_overrides.find(RAM_BYTES_KEY);
    return found == loader.kv_overrides.end() ? 0 : size_t(found->second.val_i64);
}

bool is_expert_matrix(const char * name) {
    return std::strstr(name, "_exps.weight") && !std::strstr(name, "norm");
}

} // namespace

bool leave_on_disk(llama_model_loader & loader, const llama_hparams & hparams, const LLM_TN_IMPL & name, const ggml_tensor * tensor, ggml_backend_buffer_type_t buft) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(buft);
    const bool for_the_cpu = ggml_backend_buft_is_host(buft) || (device && ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU);
    const bool in_mtp_block = name.bid >= int(hparams.n_layer()); // which runs in a context of its own
    if (!ram_bytes(loader) || !for_the_cpu || in_mtp_block || !is_expert_matrix(tensor->name)) {
        return false;
    }
    const llama_lazy_mode chosen = std::exchange(loader.lazy.mode, LLAMA_LAZY_MODE_ON);
    const bool lazy = loader.lazy.add(tensor->name, tensor, loader.no_alloc ? nullptr : &loader.require_weight(tensor->name));
    loader.lazy.mode = chosen;
    return lazy;
}

std::shared_ptr<const ExpertsOnDisk> note_experts_on_disk(const llama_model & model, const llama_model_loader & loader) {
    const auto experts = std::make_shared<ExpertsOnDisk>();
    experts->ram_bytes = ram_bytes(loader);
    for (const auto & [key, ctx] : loader.ctx_map) {
        for (ggml_tensor * tensor = ggml_get_first_tensor(ctx.get()); key.lazy && tensor; tensor = ggml_get_next_tensor(ctx.get(), tensor)) {
            if (is_expert_matrix(tensor->name)) {
                const auto & weight = loader.require_weight(tensor->name);
                experts->matrices[tensor] = { weight.idx, weight.offs };
            }
        }
    }
    if (experts->matrices.empty()) {
        return nullptr;
    }
    for (const std::string & path : loader.paths) {
        experts->paths.push_back(std::filesystem::absolute(std::filesystem::u8path(path)).u8string());
    }
    std::lock_guard lock(known_mutex);
    known[&model] = experts;
    return experts;
}

std::shared_ptr<const ExpertsOnDisk> experts_on_disk(const llama_model & model) {
    std::lock_guard lock(known_mutex);
    const auto found = known.find(&model);
    return found == known.end() ? nullptr : found->second.lock();
}

} // namespace lh
