#include "memory/lazy_tensors.hpp"

#include "llama-model-loader.h"

#include <cstring>
#include <utility>

namespace lh {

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
