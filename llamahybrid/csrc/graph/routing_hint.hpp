// A product with cached experts selects them by slot, among all the slots of a pool. A backend that sizes
// its tiles by the number of experts would make them far too narrow, so the product also names the router's
// own choices. A backend that ignores this hint gives the same result.
#pragma once

#include "ggml.h"

namespace lh {

constexpr int ROUTED_IDS_SOURCE = 3; // the first that MUL_MAT_ID does not use

// The slots are a reshaped tensor, which has no parameters of its own.
inline void hint_routing(ggml_tensor * product, ggml_tensor * routed_ids, int32_t n_experts) {
    product->src[ROUTED_IDS_SOURCE] = routed_ids;
    product->src[2]->op_params[0] = n_experts;
}

inline bool has_routing_hint(const ggml_tensor * ids) {
    return ids->op == GGML_OP_RESHAPE && ids->op_params[0] > 0;
}

// Among how many the router chose.
inline int64_t n_routed_experts(const ggml_tensor * experts, const ggml_tensor * ids) {
    return has_routing_hint(ids) ? ids->op_params[0] : experts->ne[2];
}

// `result` is the product with these ids, or the end of a run of nodes that is fused with it.
inline const ggml_tensor * routed_ids(const ggml_tensor * result, const ggml_tensor * ids) {
    if (!has_routing_hint(ids)) {
        return ids;
    }
    while (result->op != GGML_OP_MUL_MAT_ID) {
        result = result->src[0];
    }
    return result->src[ROUTED_IDS_SOURCE];
}

} // namespace lh
