// Device memory in which a layer's input, ids and weights are computed side by side, so that one
// copy takes them to the host.
#pragma once

#include "cache/layout.hpp"
#include "cpu/miss_op.hpp"
#include "ggml-cpp.h"

#include <map>

namespace lh {

class OperandPack {
public:
    OperandPack(const Layout & layout, Gpu gpu, const std::vector<int> & layers);

    // Places the operands, and returns them as views of one tensor. Where they cannot be placed, as
    // in a larger batch, it returns them as they are.
    MissOp::Operands bundle(ggml_context * ctx, int layer, const MissOp::Operands & operands) const;

private:
    struct Range {
        size_t offset, size;
    };

    Gpu gpu_;
    ggml_backend_buffer_ptr buffer_;
    std::map<int, Range> ranges_; // a range for each layer, as a model may read an operand in a later one
};

} // namespace lh
