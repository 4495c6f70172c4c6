// Leaves a model's experts in its files while it loads, and remembers where they are.
// They load as llama.cpp's lazy tensors, which are mapped. But Windows runs direct reads one at a time while their file is
// mapped, so the mapping is dropped after the load, and made again only if llama.cpp's own code must read an expert.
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

class ExpertsOnDisk {
public:
    struct Place {
        int file;
        uint64_t offset;
    };

    explicit ExpertsOnDisk(const llama_model_loader & loader);
    ~ExpertsOnDisk();

    // After the load. A file keeps its mapping if other weights are read through it.
    void unmap(const llama_model & model, llama_model_loader & loader);
    // Makes the matrices' data readable again.
    void map();
    // The same, if one of the graph's ops reads a matrix.
    void map_for(ggml_cgraph * graph);

    size_t ram_bytes;
    std::vector<std::string> paths;
    std::unordered_map<const ggml_tensor *, Place> matrices;

private:
    struct Mappings;
    std::unique_ptr<Mappings> mappings_;
};

// For a tensor that would go to `buft`.
bool leave_on_disk(llama_model_loader & loader, const llama_hparams & hparams, const LLM_TN_IMPL & name, const ggml_tensor * tensor, ggml_backend_buffer_type_t buft);

// Once the model has its tensors. It must keep the result for as long as it lives.
std::shared_ptr<ExpertsOnDisk> note_experts_on_disk(const llama_model & model, const llama_model_loader & loader);

// Null if there are none.
std::shared_ptr<ExpertsOnDisk> experts_on_disk(const llama_model & model);

} // namespace lh
