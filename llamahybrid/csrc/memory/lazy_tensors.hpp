// llama.cpp's lazy tensors stay in the file whatever the load mode: they are mapped, and the load reads none of them.
#pragma once

#include "ggml.h"

struct llama_hparams;
struct llama_model_loader;

namespace lh {

bool is_expert_matrix(const ggml_tensor * tensor);

// False where files cannot be mapped.
bool make_lazy(llama_model_loader & loader, const ggml_tensor * tensor);

// A token reads a few rows of an n-gram table, and the RAM is better spent on experts. Left to itself, llama.cpp
// reads the whole table for an integrated GPU. ModelFacts.table follows this rule.
void keep_tables_lazy(llama_model_loader & loader, const llama_hparams & hparams);

} // namespace lh
