#include "emulator/fusion.hpp"

#include "ggml-impl.h"

#include <algorithm>
#include <vector>

namespace lh::emulator {

namespace {

using Ops = std::vector<ggml_op>;

// ggml-cuda's commonest fusions. Of two that start alike, the longer comes first.
const std::vector<Ops> RUNS = {
    { GGML_OP_MUL_MAT_ID, GGML_OP_ADD_ID, GGML_OP_MUL_MAT_ID, GGML_OP_ADD_ID, GGML_OP_GLU },
    { GGML_OP_MUL_MAT_ID, GGML_OP_MUL_MAT_ID, GGML_OP_GLU },
    { GGML_OP_MUL_MAT_ID, GGML_OP_ADD_ID },
    { GGML_OP_MUL_MAT, GGML_OP_MUL_MAT, GGML_OP_GLU },
    { GGML_OP_MUL_MAT, GGML_OP_ADD },
    { GGML_OP_RMS_NORM, GGML_OP_MUL, GGML_OP_ROPE },
    { GGML_OP_RMS_NORM, GGML_OP_MUL, GGML_OP_ADD },
    { GGML_OP_RMS_NORM, GGML_OP_MUL },
    { GGML_OP_RMS_NORM, GGML_OP_SCALE },
    { GGML_OP_ROPE, GGML_OP_VIEW, GGML_OP_SET_ROWS },
    { GGML_OP_SSM_CONV, GGML_OP_UNARY },
    { GGML_OP_UNARY, GGML_OP_MUL },
    { GGML_OP_ADD, GGML_OP_ADD, GGML_OP_ADD },
    { GGML_OP_ADD, GGML_OP_ADD },
};

// The router's top-k has two results: the ids, which are its view, and the weights.
const Ops TOP_K = { GGML_OP_SOFT_MAX, GGML_OP_RESHAPE, GGML_OP_ARGSORT, GGML_OP_VIEW, GGML_OP_GET_ROWS };
const Ops NORMALISING = { GGML_OP_RESHAPE, GGML_OP_SUM_ROWS, GGML_OP_CLAMP, GGML_OP_DIV, GGML_OP_RESHAPE };
constexpr int IDS_IN_TOP_K = 3;

Ops joined(Ops first, const Ops & second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

// Nothing outside the run may read any node of it but the results.
int length_if_fused(const ggml_cgraph * graph, int first, const Ops & ops, std::vector<int> results = {}) {
    const int length = int(ops.size());
    results.push_back(first + length - 1);
    return ggml_can_fuse_subgraph(graph, first, length, ops.data(), results.data(), int(results.size())) ? length : 0;
}

// The product with the router's weights, a view of it for each expert, and their sum.
Ops weighted_sum(const ggml_tensor * product) {
    const size_t n_used = size_t(std::clamp<int64_t>(product->ne[1], 2, 15));
    return joined(joined({ GGML_OP_MUL }, Ops(n_used, GGML_OP_VIEW)), Ops(n_used - 1, GGML_OP_ADD));
}

} // namespace

int fused_length(const ggml_cgraph * graph, int first) {
    const ggml_tensor * node = graph->nodes[first];
    if (node->op == GGML_OP_SOFT_MAX) {
        const std::vector<int> ids = { first + IDS_IN_TOP_K };
        return std::max({ 1, length_if_fused(graph, first, TOP_K, ids), length_if_fused(graph, first, joined(TOP_K, NORMALISING), ids) });
    }
    if (node->op == GGML_OP_MUL) {
        return std::max(1, length_if_fused(graph, first, weighted_sum(node)));
    }
    if (node->op == GGML_OP_MUL_MAT && node->ne[1] > 1) { // a dense product fuses for one token only
        return 1;
    }
    for (const Ops & ops : RUNS) {
        if (const int length = ops[0] == node->op ? length_if_fused(graph, first, ops) : 0) {
            return length;
        }
    }
    return 1;
}

} // namespace lh::emulator
