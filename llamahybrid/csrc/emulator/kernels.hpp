// Runs a split with the CPU's kernels, as strictly as CUDA would, and works out what it costs.
#pragma once

#include "emulator/machine.hpp"
#include "ggml-cpp.h"

#include <deque>
#include <vector>

namespace lh::emulator {

bool supports_op(const ggml_tensor * op);
bool wants_offload(const ggml_tensor * op);
size_t allocation_size(const ggml_tensor * tensor);

// A copy of a split, as its caller may rebuild the graph before the device gets round to it.
class Kernels {
public:
    explicit Kernels(ggml_cgraph * graph);

    // Returns the device's time. Aborts on ids that CUDA would fault on.
    double run(ggml_backend_t cpu, const Machine & machine) const;

    // Whether a recording of the one would replay the other.
    bool same_launches(const Kernels & other) const { return signature_ == other.signature_; }
    size_t count() const { return count_; }
    const char * label() const { return nodes_.empty() ? "" : nodes_.front()->name; }

private:
    std::deque<ggml_tensor> tensors_;
    std::vector<ggml_tensor *> nodes_;
    size_t count_ = 0; // after fusion
    std::vector<int64_t> signature_;
    ggml_context_ptr ctx_;
    ggml_cgraph * scratch_;
};

} // namespace lh::emulator
