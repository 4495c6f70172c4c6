// Puts our ops in place of ggml's, inside the CPU backend, just before it runs a graph. The scheduler,
// the allocator and every other backend see only llama.cpp's own graph.
#pragma once

#include "cpu/kernel_choice.hpp"
#include "ggml-backend.h"

namespace lh {

class Rewrite;

// Replaces or drops every node for which we have a faster way.
void choose_ops(Rewrite & rewrite);

// It does nothing if `set` is llama.cpp's own path.
void use_our_ops(ggml_backend_t cpu_backend, const InstructionSet & set);

} // namespace lh
