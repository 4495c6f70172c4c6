// A vector's products with chosen rows of a matrix in RAM, which are read where they lie.
#pragma once

#include "ggml.h"

namespace lh {

// The graph node, with a product for each of `ids`. It runs on the CPU.
ggml_tensor * mul_picked_rows(ggml_context * ctx, ggml_tensor * matrix, ggml_tensor * ids, ggml_tensor * vector);

} // namespace lh
