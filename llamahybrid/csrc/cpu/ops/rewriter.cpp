#include "cpu/ops/rewriter.hpp"

#include "cpu/ops/op.hpp"
#include "ggml-impl.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace lh {

namespace {

class Rewriter {
public:
    explicit Rewriter(const InstructionSet & set) : set_(set) {}

    // The result is valid until the next call.
    ggml_cgraph * rewrite(ggml_cgraph & graph, int n_threads) {
        if (n_threads <= 0) { // ggml then chooses the number, and our ops could not size their scratch memory
            return &graph;
        }
        Rewrite & rewrite = rewrite_.emplace(graph, set_, n_threads);
        choose_ops(rewrite);
        nodes_.clear();
        size_t n_ours = 0;
        for (int i = rewrite.next(-1); i >= 0; i = rewrite.next(i)) {
            nodes_.push_back(rewrite.replacement(i) ? node_for(*rewrite.replacement(i), n_ours++) : rewrite.node(i));
        }
        graph_ = graph;
        graph_.nodes = nodes_.data();
        graph_.n_nodes = int(nodes_.size());
        return &graph_;
    }

private:
    struct CustomNode {
        ggml_tensor tensor;
        Rewriter * owner;
        Op * op;
    };

    static void run(ggml_tensor *, int thread, int, void * user_data) {
        const CustomNode & node = *static_cast<const CustomNode *>(user_data);
        node.op->run(thread, reinterpret_cast<char *>(node.owner->scratch_.get()));
    }

    ggml_tensor * node_for(Op & op, size_t number) {
        if (number == custom_nodes_.size()) {
            CustomNode & node = *custom_nodes_.emplace_back(new CustomNode{ {}, this, nullptr });
            const ggml_custom_op_params params = { run, GGML_N_TASKS_MAX, &node };
            std::memcpy(node.tensor.op_params, &params, sizeof(params));
            std::fill_n(node.tensor.ne, GGML_MAX_DIMS, 1);
            node.tensor.op = GGML_OP_CUSTOM;
            node.tensor.flags = GGML_TENSOR_FLAG_COMPUTE;
        }
        if (op.scratch_size > scratch_size_) {
            scratch_.reset(new CacheLine[op.scratch_size / sizeof(CacheLine) + 1]); // not cleared, so that unused pages cost nothing
            scratch_size_ = op.scratch_size;
        }
        custom_nodes_[number]->op = &op;
        return &custom_nodes_[number]->tensor;
    }

    const InstructionSet set_;
    std::optional<Rewrite> rewrite_;
    std::vector<std::unique_ptr<CustomNode>> custom_nodes_;
    std::vector<ggml_tensor *> nodes_;
    ggml_cgraph graph_ = {};
    std::unique_ptr<CacheLine[]> scratch_;
    size_t scratch_size_ = 0;
};

} // namespace

void choose_ops(Rewrite & rewrite) {
    for (int i = rewrite.next(-1); i >= 0; i = rewrite.next(i)) {
        switch (rewrite.node(i)->op) {
            case GGML_OP_MUL_MAT:         rewrite_mul_mat(rewrite, i); break;
            case GGML_OP_FLASH_ATTN_EXT:  rewrite_flash_attention(rewrite, i); break;
            case GGML_OP_GATED_DELTA_NET: rewrite_delta_net(rewrite, i); break;
            case GGML_OP_CONCAT:          rewrite_convolution(rewrite, i); break;
            default:                      break;
        }
    }
}

void use_our_ops(ggml_backend_t cpu_backend, const InstructionSet & set) {
    if (!set.floats) {
        return;
    }
    using SetRewriter = void (*)(ggml_backend_t, std::function<ggml_cgraph *(ggml_cgraph *, int)>);
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu_backend));
    reinterpret_cast<SetRewriter>(ggml_backend_reg_get_proc_address(registry, "ggml_backend_cpu_set_rewriter"))(
        cpu_backend, [rewriter = std::make_shared<Rewriter>(set)](ggml_cgraph * graph, int n_threads) { return rewriter->rewrite(*graph, n_threads); });
}

} // namespace lh
