#include "emulator/kernels.hpp"

#include "base/environment.hpp"
#include "emulator/device_costs.hpp"
#include "emulator/fusion.hpp"
#include "emulator/op_sizes.hpp"
#include "ggml-backend.h"

#include <algorithm>
#include <cstring>

namespace lh::emulator {

namespace {

constexpr int64_t CUDA_LARGE_BATCH = 32; // the modelled device's own threshold, which the engine's need not equal
constexpr int64_t ROW_PADDING = 512;

void check_ids(const ggml_tensor * op) {
    const ggml_tensor * experts = op->src[0], * ids = op->src[2];
    for (int64_t token = 0; token < ids->ne[1]; ++token) {
        for (int64_t position = 0; position < ids->ne[0]; ++position) {
            const int32_t id = id_at(ids, position, token);
            if (id < 0 || id >= experts->ne[2]) {
                GGML_ABORT("emulated device: %s selects expert %d, which is out of range", op->name, id);
            }
            for (int64_t earlier = 0; earlier < position; ++earlier) {
                if (id_at(ids, earlier, token) == id) {
                    GGML_ABORT("emulated device: %s selects expert %d twice for one token", op->name, id);
                }
            }
        }
    }
}

// Past a whole tensor lies its padding; past a view there must be more of the tensor.
void check_room_to_overread(const ggml_tensor * op) {
    const ggml_tensor * experts = op->src[0];
    if (op->op == GGML_OP_MUL_MAT_ID && ggml_is_quantized(experts->type) && experts->view_src &&
        experts->ne[2] < experts->view_src->ne[2] && experts->view_offs + ggml_nbytes(experts) >= ggml_nbytes(experts->view_src)) {
        GGML_ABORT("emulated device: %s would read past the end of %s", op->name, experts->view_src->name);
    }
}

// With `skip_prompts`. These are nearly all of a prompt's arithmetic, and none decides the routing of the Qwen3.6 shape.
bool is_skipped(const ggml_tensor * op) {
    switch (op->op) {
        case GGML_OP_MUL_MAT:         return ggml_is_quantized(op->src[0]->type) && op->ne[1] * op->ne[2] >= CUDA_LARGE_BATCH;
        case GGML_OP_MUL_MAT_ID:
        case GGML_OP_FLASH_ATTN_EXT:  return op->ne[2] >= CUDA_LARGE_BATCH;
        case GGML_OP_GATED_DELTA_NET: return op->src[0]->ne[2] >= CUDA_LARGE_BATCH;
        default:                      return false;
    }
}

} // namespace

bool supports_op(const ggml_tensor * op) {
    switch (op->op) {
        case GGML_OP_CUSTOM:
        case GGML_OP_MAP_CUSTOM1:
        case GGML_OP_MAP_CUSTOM2:
        case GGML_OP_MAP_CUSTOM3:
            return false;
        case GGML_OP_ADD:
        case GGML_OP_SUB:
        case GGML_OP_MUL:
        case GGML_OP_DIV:
        case GGML_OP_REPEAT:
            if (op->type == GGML_TYPE_I32 || ggml_is_quantized(op->type)) {
                return false;
            }
            break;
        default:
            break;
    }
    return ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), op);
}

bool wants_offload(const ggml_tensor * op) {
    const std::string chosen = environment::ggml_offload_batch();
    const int64_t min_batch = chosen.empty() ? CUDA_LARGE_BATCH : std::atoi(chosen.c_str());
    switch (op->op) {
        case GGML_OP_GET_ROWS:   return false;
        case GGML_OP_MUL_MAT:    return op->ne[1] >= min_batch;
        case GGML_OP_MUL_MAT_ID:
        case GGML_OP_ROPE:       return op->ne[2] >= min_batch;
        default:                 return ggml_nrows(op) >= min_batch;
    }
}

size_t allocation_size(const ggml_tensor * tensor) {
    const int64_t short_by = ggml_is_quantized(tensor->type) ? (ROW_PADDING - tensor->ne[0] % ROW_PADDING) % ROW_PADDING : 0;
    return ggml_nbytes(tensor) + ggml_row_size(tensor->type, short_by);
}

Kernels::Kernels(ggml_cgraph * graph) {
    const auto copy = [&](const ggml_tensor * tensor) {
        signature_.insert(signature_.end(), std::begin(tensor->ne), std::end(tensor->ne));
        signature_.push_back(int64_t(reinterpret_cast<intptr_t>(tensor->data)));
        return &tensors_.emplace_back(*tensor);
    };
    for (int i = 0, fused_until = 0; i < ggml_graph_n_nodes(graph); ++i) {
        if (const ggml_tensor * node = ggml_graph_node(graph, i); does_work(node)) {
            if (!supports_op(node)) {
                GGML_ABORT("emulated device: it was given %s (%s), which it does not support", node->name, ggml_op_name(node->op));
            }
            check_room_to_overread(node);
            if (i >= fused_until) {
                fused_until = i + fused_length(graph, i);
                count_ += count_kernels(node);
            }
            nodes_.push_back(copy(node));
            signature_.push_back(node->op);
            for (ggml_tensor *& src : nodes_.back()->src) {
                src = src ? copy(src) : nullptr;
            }
        }
    }
    ctx_.reset(ggml_init({ ggml_graph_overhead_custom(nodes_.size() + 1, false), nullptr, /* no_alloc */ true }));
    scratch_ = ggml_new_graph_custom(ctx_.get(), nodes_.size() + 1, false);
}

double Kernels::run(ggml_backend_t cpu, const Machine & machine) const {
    const auto compute_gathered = [&] {
        if (ggml_graph_n_nodes(scratch_) > 0 && ggml_backend_graph_compute(cpu, scratch_) != GGML_STATUS_SUCCESS) {
            GGML_ABORT("emulated device: the host ran out of memory");
        }
        ggml_graph_clear(scratch_);
    };
    double seconds = double(count_) * machine.kernel_us * MICRO;
    for (ggml_tensor * node : nodes_) {
        if (node->op == GGML_OP_MUL_MAT_ID) {
            compute_gathered();
            check_ids(node);
        }
        seconds += device_seconds(node, machine);
        if (machine.skip_prompts > 0 && is_skipped(node)) {
            compute_gathered();
            std::memset(node->data, 0, ggml_nbytes(node));
        } else {
            ggml_graph_add_node(scratch_, node);
        }
    }
    compute_gathered();
    return seconds;
}

} // namespace lh::emulator
