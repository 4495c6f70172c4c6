#include "cpu/ops/op.hpp"

#include "ggml-impl.h"

#include <algorithm>

namespace lh {

namespace {

constexpr int FARTHEST_READER = 256; // in nodes

} // namespace

Rewrite::Rewrite(const ggml_cgraph & graph, const InstructionSet & of, int threads) : set(of), n_threads(threads), graph_(graph), ops_(graph.n_nodes), computes_(graph.n_nodes) {
    for (int i = 0; i < graph.n_nodes; ++i) {
        computes_[i] = !ggml_op_is_empty(node(i)->op) && (node(i)->flags & GGML_TENSOR_FLAG_COMPUTE) && !ggml_is_empty(node(i));
    }
}

ggml_tensor * Rewrite::node(int index) const {
    return graph_.nodes[index];
}

int Rewrite::next(int index) const {
    while (++index < n_nodes() && !computes(index)) {}
    return index < n_nodes() ? index : -1;
}

std::optional<std::vector<int>> Rewrite::readers(int index) const {
    std::vector<const ggml_tensor *> aliases;
    std::vector<int> found;
    int n_unseen = 0;
    const auto add_alias = [&](int at) {
        aliases.push_back(node(at));
        n_unseen += ggml_node_get_use_count(&graph_, at) + bool(node(at)->flags & GGML_TENSOR_FLAG_OUTPUT);
    };
    add_alias(index);
    for (int at = index + 1; n_unseen > 0 && at < std::min(n_nodes(), index + FARTHEST_READER); ++at) {
        const auto is_alias = [&](const ggml_tensor * source) { return source && std::count(aliases.begin(), aliases.end(), source); };
        const int n_uses = int(std::count_if(std::begin(node(at)->src), std::end(node(at)->src), is_alias));
        n_unseen -= n_uses;
        if (n_uses > 0 && ggml_op_is_empty(node(at)->op)) {
            add_alias(at);
        } else if (n_uses > 0 && !ggml_is_empty(node(at))) {
            found.push_back(at);
        }
    }
    return n_unseen == 0 ? std::optional(found) : std::nullopt;
}

} // namespace lh
