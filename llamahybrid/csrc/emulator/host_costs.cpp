#include "emulator/host_costs.hpp"

#include "cpu/kernel_rates.hpp"
#include "emulator/op_sizes.hpp"

namespace lh::emulator {

namespace {

constexpr double NODE_SECONDS = 0.5 * MICRO; // the threads meet after each
constexpr double PLAIN_GBPS = 10;            // of the operands of an op without weights

} // namespace

double core_speed(const Machine & machine) {
    return machine.core_gbps * reference_seconds_per_gb(GGML_TYPE_Q4_K, 1, /* fused */ false);
}

void CpuWork::add_product(ggml_type type, size_t bytes, int n_tokens, bool fused) {
    shared_seconds += double(bytes) / GIGA * reference_seconds_per_gb(type, n_tokens, fused);
    weight_bytes += bytes;
}

void CpuWork::add_node(const ggml_tensor * node) {
    if (!does_work(node)) {
        return;
    }
    serial_seconds += NODE_SECONDS;
    const auto add_broadcast = [&](const ggml_tensor * matrices, const ggml_tensor * inputs) {
        add_product(matrices->type, dense_bytes(matrices), int(ggml_nrows(inputs) / (matrices->ne[2] * matrices->ne[3])), false);
    };
    switch (node->op) {
        case GGML_OP_MUL_MAT:
            add_broadcast(node->src[0], node->src[1]);
            break;
        case GGML_OP_MUL_MAT_ID:
            for (const auto & [expert, n_uses] : count_uses(node->src[2])) {
                add_product(node->src[0]->type, node->src[0]->nb[2], n_uses, false);
            }
            break;
        case GGML_OP_FLASH_ATTN_EXT:
            add_broadcast(node->src[1], node->src[0]);
            add_broadcast(node->src[2], node->src[0]);
            break;
        case GGML_OP_CUSTOM:
            break;
        default:
            shared_seconds += double(bytes_moved(node)) / (PLAIN_GBPS * GIGA);
    }
}

} // namespace lh::emulator
