#include "emulator/op_sizes.hpp"

#include <algorithm>

namespace lh::emulator {

bool does_work(const ggml_tensor * node) {
    const bool view = node->op == GGML_OP_NONE || node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE ||
                      node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
    return !view && !ggml_is_empty(node) && (node->flags & GGML_TENSOR_FLAG_COMPUTE);
}

int32_t id_at(const ggml_tensor * ids, int64_t position, int64_t token) {
    return *reinterpret_cast<const int32_t *>(static_cast<const char *>(ids->data) + position * ids->nb[0] + token * ids->nb[1]);
}

std::map<int32_t, int> count_uses(const ggml_tensor * ids) {
    std::map<int32_t, int> n_uses;
    for (int64_t token = 0; token < ids->ne[1]; ++token) {
        for (int64_t position = 0; position < ids->ne[0]; ++position) {
            ++n_uses[id_at(ids, position, token)];
        }
    }
    n_uses.erase(-1); // which the CPU skips
    return n_uses;
}

size_t dense_bytes(const ggml_tensor * tensor) {
    return std::min(ggml_nbytes(tensor), ggml_row_size(tensor->type, tensor->ne[0]) * size_t(ggml_nrows(tensor)));
}

size_t bytes_moved(const ggml_tensor * op) {
    switch (op->op) {
        case GGML_OP_GET_ROWS:   return 2 * dense_bytes(op);
        case GGML_OP_SET_ROWS:   return 2 * dense_bytes(op->src[0]);
        case GGML_OP_ADD_ID:     return 3 * dense_bytes(op);
        case GGML_OP_CPY:        return dense_bytes(op->src[0]) + dense_bytes(op);
        case GGML_OP_MUL_MAT_ID: return count_uses(op->src[2]).size() * op->src[0]->nb[2] + dense_bytes(op->src[1]) + dense_bytes(op);
        default:                 break;
    }
    size_t bytes = dense_bytes(op);
    for (const ggml_tensor * src : op->src) {
        bytes += src ? dense_bytes(src) : 0;
    }
    return bytes;
}

double flops(const ggml_tensor * op) {
    if (op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID) {
        return 2.0 * double(op->src[0]->ne[0]) * double(ggml_nelements(op));
    }
    if (op->op == GGML_OP_FLASH_ATTN_EXT) {
        return 2.0 * double(op->src[1]->ne[1]) * double(ggml_nelements(op->src[0]) + ggml_nelements(op));
    }
    return double(ggml_nelements(op));
}

} // namespace lh::emulator
