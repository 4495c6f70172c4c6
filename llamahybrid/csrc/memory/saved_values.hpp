// llama.cpp keeps a KV cache's values cell by cell with flash attention, and element by element without it.
// A state that was saved in one layout is read into the other here.
#pragma once

#include "ggml.h"

#include <vector>

class llama_io_read_i;

namespace lh {

// Reads one layer's values, of `width` elements each, into these cells of `values`, which has the layout that the state has not.
// False, with the reason in the log, if the state is of another type or width.
bool read_values_of_other_layout(llama_io_read_i & io, bool saved_transposed, ggml_tensor * values, uint32_t width, const std::vector<uint32_t> & cells);

} // namespace lh
