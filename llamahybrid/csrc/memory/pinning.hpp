// Pins the experts of as many whole layers as the budget and the driver allow. Each expert is in RAM once.
#pragma once

#include "ggml-backend.h"
#include "llama-mmap.h"

struct llama_model;
struct llama_model_loader;

namespace lh {

// For a tensor that would go to `buft`. A layer beyond the budget stays mapped, which Windows does not count against its commit limit.
bool leave_unpinned(llama_model_loader & loader, const ggml_tensor * tensor, ggml_backend_buffer_type_t buft);

// In place of ggml_backend_alloc_ctx_tensors_from_buft. Once the driver refuses a layer, the rest get ordinary RAM.
ggml_backend_buffer_t allocate_weights(ggml_context * ctx, ggml_backend_buffer_type_t buft);

// At the end of the load, so that the first reply need not wait for the disk. With `locks`, they also stay in RAM.
void page_in_unpinned_experts(const llama_model & model, const llama_model_loader & loader, llama_mlocks * locks);

} // namespace lh
