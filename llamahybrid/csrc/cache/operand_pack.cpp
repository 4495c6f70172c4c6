#include "cache/operand_pack.hpp"

#include "graph/views.hpp"

#include <algorithm>
#include <stdexcept>

namespace lh {

OperandPack::OperandPack(const Layout & layout, Gpu gpu, const std::vector<int> & layers) : gpu_(gpu) {
    size_t size = 0;
    for (int layer : layers) {
        ranges_[layer] = { size, layout.operand_pack_bytes(layer) };
        size += ranges_[layer].size;
    }
    buffer_.reset(ggml_backend_buft_alloc_buffer(gpu.buft, size));
    if (!buffer_) {
        throw std::runtime_error("out of GPU memory for the hybrid cache");
    }
    // The scheduler copies ahead only from such a buffer.
    ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_COMPUTE);
}

MissOp::Operands OperandPack::bundle(ggml_context * ctx, int layer, const MissOp::Operands & operands) const {
    const Range range = ranges_.at(layer);
    std::array<size_t, MissOp::N_OPERANDS + 1> starts = {};
    for (size_t i = 0; i < operands.size(); ++i) {
        const ggml_tensor * base = base_of(operands[i]);
        const bool shared = std::any_of(operands.begin(), operands.begin() + i, [&](ggml_tensor * other) { return base_of(other) == base; });
        starts[i + 1] = GGML_PAD(starts[i] + ggml_backend_buft_get_alloc_size(gpu_.buft, base), ggml_backend_buft_get_alignment(gpu_.buft));
        if (shared || base->buffer || base->op == GGML_OP_NONE || starts[i + 1] > range.size || !ggml_backend_supports_op(gpu_.backend, base)) {
            return operands;
        }
    }
    char * memory = static_cast<char *>(ggml_backend_buffer_get_base(buffer_.get())) + range.offset;
    ggml_tensor * whole = ggml_format_name(ggml_new_tensor_1d(ctx, GGML_TYPE_I8, int64_t(starts.back())), "ffn_moe_operands-%d", layer);
    ggml_backend_tensor_alloc(buffer_.get(), whole, memory);

    MissOp::Operands views;
    for (size_t i = 0; i < operands.size(); ++i) {
        ggml_backend_tensor_alloc(buffer_.get(), base_of(operands[i]), memory + starts[i]);
        views[i] = ggml_dup_tensor(ctx, operands[i]);
        std::copy(std::begin(operands[i]->nb), std::end(operands[i]->nb), views[i]->nb);
        views[i]->view_src = whole;
        views[i]->view_offs = starts[i] + operands[i]->view_offs;
    }
    return views;
}

} // namespace lh
