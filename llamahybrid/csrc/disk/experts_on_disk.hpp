// Leaves a model's experts in its files while it loads, and remembers where they are.
// They become llama.cpp's lazy tensors: mapped, for a layer that our op cannot run, and otherwise never touched.
#pragma once

#include "ggml-backend.h"

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

struct llama_hparams;
struct llama_model;
struct llama_model_loader;
struct LLM_TN_IMPL;

namespace lh {

// The budget travels as an override of the model's metadata, as llama_model_params may not change its layout.
constexpr const char * RAM_BYTES_KEY = "llamahybrid.moe_ram_bytes";

struct ExpertsOnDisk {
    struct Place {
        int file;
        uint64_t offset;
    };
    size_t ram_bytes;
    std::vector<std::string> paths;
    std::unordered_map<const ggml_tensor *, Place> matrices;
};

// For a tensor that would go to `buft`.
bool leave_on_disk(llama_model_loader & loader, const llama_hparams & hparams, const LLM_TN_IMPL & name, const ggml_tensor * tensor, ggml_backend_buffer_type_t buft);

// Once the model has its tensors. It must keep the result for as long as it lives.
std::shared_ptr<const ExpertsOnDisk> note_experts_on_disk(const llama_model & model, const llama_model_loader & loader);

// Null if there are none.
std::shared_ptr<const ExpertsOnDisk> experts_on_disk(const llama_model & model);

} // namespace lh
