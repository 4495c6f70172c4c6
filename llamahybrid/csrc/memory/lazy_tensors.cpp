#include "lazy_tensors.hpp"

#include "llama-model-loader.h"

#include <cstring>
#include <utility>

namespace lh {

size_t budget_of(const llama_model_loader & loader, const char * key, size_t if_absent) {
    const auto found = loader.kv_overrides.find(key);
    return found == loader.kv_overrides.end() ? if_absent : size_t(found->second.val_i64);
}

bool is_expert_matrix(const ggml_tensor * tensor) {
    return std::strstr(tensor->name, "_exps.weight") && !std::strstr(tensor->name, "norm");
}

bool make_lazy(llama_model_loader & loader, const ggml_tensor * tensor) {
    const llama_lazy_mode chosen = std::exchange(loader.lazy.mode, LLAMA_LAZY_MODE_ON);
    const bool lazy = loader.lazy.add(tensor->name, tensor, loader.no_alloc ? nullptr : &loader.require_weight(tensor->name));
    loader.lazy.mode = chosen;
    return lazy;
}

void keep_tables_lazy(llama_model_loader & loader, const llama_hparams & hparams) {
    if (hparams.n_expert > 0 && loader.lazy.mode == LLAMA_LAZY_MODE_AUTO) {
        loader.lazy.mode = LLAMA_LAZY_MODE_ON;
    }
}

} // namespace lh
