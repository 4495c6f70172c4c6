// llama.cpp's KV cache saves and loads a whole sequence. When its stream is one of these, it does so for a part.
#pragma once

#include "llama-io.h"
#include "llama.h"

namespace lh {

// Takes the cells of these positions only, also where a sliding window has passed them.
struct KvRangeWriter : llama_io_write_i {
    llama_pos from = 0, to = 0;

    bool takes(llama_pos position) const { return from <= position && position < to; }
};

// Adds its cells to those that the sequence has.
struct KvRangeReader : llama_io_read_i {};

} // namespace lh
