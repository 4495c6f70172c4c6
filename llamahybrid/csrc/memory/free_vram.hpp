// How much of a GPU's memory is really free.
#pragma once

#include "llama.h"

// As ggml_backend_dev_memory, but it also counts what other programs hold. On Windows and in WSL, CUDA leaves that out.
extern "C" LLAMA_API void lh_device_memory(ggml_backend_dev_t device, size_t * free, size_t * total);
