#include "emulator/device_costs.hpp"

#include "emulator/op_sizes.hpp"
#include "graph/routing_hint.hpp"

#include <algorithm>

namespace lh::emulator {

namespace {

// Tokens, up to which a quantised product reads its weights once, as vectors or in groups of a few.
constexpr int64_t MOST_AS_VECTORS = 8, MOST_AS_FEW = 24;
constexpr int64_t SHORTEST_ROW_AS_FEW = 2048;
constexpr int64_t TILE_WIDTHS[] = { 8, 16, 24, 32, 40, 48, 64, 80, 96, 112, 128 };

int64_t divide_up(int64_t dividend, int64_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

bool is_product(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

int64_t n_tokens(const ggml_tensor * product) {
    return product->ne[product->op == GGML_OP_MUL_MAT_ID ? 2 : 1];
}

// The kernel for a few tokens takes neither short dense rows nor the experts' gate and up, which share an input.
bool is_tiled(const ggml_tensor * node) {
    if (!is_product(node) || !ggml_is_quantized(node->src[0]->type)) {
        return false;
    }
    const bool takes_few = node->op == GGML_OP_MUL_MAT ? node->src[0]->ne[0] >= SHORTEST_ROW_AS_FEW : node->src[1]->ne[1] > 1;
    return n_tokens(node) > (takes_few ? MOST_AS_FEW : MOST_AS_VECTORS);
}

// The narrowest that needs the fewest tiles for a matrix's tokens, which for an expert are the mean's.
int64_t tile_width(const ggml_tensor * product) {
    const int64_t columns = product->op == GGML_OP_MUL_MAT ? n_tokens(product) :
        divide_up(ggml_nelements(product->src[2]), n_routed_experts(product->src[0], product->src[2]));
    return *std::min_element(std::begin(TILE_WIDTHS), std::end(TILE_WIDTHS),
                             [&](int64_t a, int64_t b) { return divide_up(columns, a) < divide_up(columns, b); });
}

// Each tile loads and unpacks its matrix, and then computes all its columns, whether tokens fill them or not.
double tiled_seconds(const ggml_tensor * product, const Machine & machine) {
    const ggml_tensor * weights = product->src[0];
    const int64_t width = tile_width(product);
    int64_t n_tiles = 0;
    if (product->op == GGML_OP_MUL_MAT) {
        n_tiles = divide_up(n_tokens(product), width) * product->ne[2] * product->ne[3];
    } else {
        for (const auto & [expert, n_uses] : count_uses(routed_ids(product, product->src[2]))) {
            n_tiles += divide_up(n_uses, width);
        }
    }
    const double bytes = double(ggml_row_size(weights->type, weights->ne[0]) * weights->ne[1]);
    const double tile_flops = 2.0 * double(weights->ne[0] * weights->ne[1] * width);
    return double(n_tiles) * (bytes / (machine.vram_gbps * GIGA) + tile_flops / (machine.tflops * TERA));
}

} // namespace

// Dense tiles and attention are shared out by their rows' lengths, and a last kernel adds up the parts.
int count_kernels(const ggml_tensor * node) {
    if (!is_product(node)) {
        return node->op == GGML_OP_FLASH_ATTN_EXT ? 2 : 1;
    }
    const bool quantises_input = ggml_is_quantized(node->src[0]->type);
    if (node->op == GGML_OP_MUL_MAT) {
        return 1 + quantises_input + is_tiled(node);
    }
    const bool groups_by_expert = !quantises_input || is_tiled(node);
    const bool points_at_slots = has_routing_hint(node->src[2]) && (groups_by_expert || n_tokens(node) > MOST_AS_VECTORS);
    return 1 + quantises_input + groups_by_expert + points_at_slots;
}

double device_seconds(const ggml_tensor * node, const Machine & machine) {
    if (is_tiled(node)) {
        return tiled_seconds(node, machine);
    }
    return std::max(double(bytes_moved(node)) / (machine.vram_gbps * GIGA), flops(node) / (machine.tflops * TERA));
}

} // namespace lh::emulator
