// Orders a small batch's graph so that the device has as much as possible to do while the CPU computes a layer's misses.
#include "cache/hybrid_cache.hpp"

#include "graph/early_inputs.hpp"
#include "graph/views.hpp"

#include <algorithm>
#include <unordered_set>

namespace lh {

namespace {

using Tensors = std::unordered_set<const ggml_tensor *>;

bool is_miss_op(const ggml_tensor * node) {
    return node->op == GGML_OP_CUSTOM && (node->flags & SENT_WITHOUT_WAITING);
}

bool writes_in_place(const ggml_tensor * node) {
    return node->view_src && !ggml_op_is_empty(node->op);
}

template <typename Test> bool any_source(const ggml_tensor * node, Test test) {
    return std::any_of(std::begin(node->src), std::end(node->src), [&](const ggml_tensor * src) { return src && test(src); });
}

bool reads(const ggml_tensor * node, const Tensors & tensors) {
    return any_source(node, [&](const ggml_tensor * src) { return tensors.count(src) > 0; });
}

// Returns where the others start.
ggml_tensor ** move_to_front(ggml_tensor ** first, ggml_tensor ** end, const Tensors & nodes) {
    return std::stable_partition(first, end, [&](const ggml_tensor * node) { return nodes.count(node) > 0; });
}

// Models build their shared expert after the routed ones, which would leave it waiting for the CPU.
// So the CPU's op, and what follows from it alone, moves down to where another branch joins it.
ggml_tensor ** put_shared_expert_first(ggml_tensor ** miss_op, ggml_tensor ** end) {
    Tensors delayed = { *miss_op }, passed;
    ggml_tensor ** next = miss_op + 1;
    for (; next != end; ++next) {
        const bool follows = reads(*next, delayed), starts_split = (*next)->flags & STARTS_SPLIT;
        if (writes_in_place(*next) || starts_split || (follows && (!passed.empty() || (*next)->op == GGML_OP_MUL_MAT))) {
            break;
        }
        (follows ? delayed : passed).insert(*next);
    }
    return move_to_front(miss_op, next, passed);
}

// The next layer gathers its recurrent states without regard to this layer's result.
ggml_tensor ** put_next_states_first(ggml_tensor ** miss_op, ggml_tensor ** end, ggml_backend_buffer_type_t device) {
    const auto is_state = [&](const ggml_tensor * tensor) {
        ggml_backend_buffer_t buffer = base_of(tensor)->buffer;
        return buffer && ggml_backend_buffer_get_type(buffer) == device && ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_ANY;
    };
    Tensors moved, staying, read, written; // the last two hold the memory that the staying nodes use
    ggml_tensor ** next = miss_op;
    for (; next != end && !((*next)->flags & STARTS_SPLIT); ++next) {
        const ggml_tensor * node = *next;
        const bool is_wanted = any_source(node, is_state) || (reads(node, moved) && ggml_op_is_empty(node->op));
        const bool is_free = !reads(node, staying) && !any_source(node, [&](const ggml_tensor * src) { return written.count(base_of(src)) > 0; }) &&
                             !(writes_in_place(node) && read.count(node->view_src));
        (is_wanted && is_free ? moved : staying).insert(node);
        if (staying.count(node) && !ggml_op_is_empty(node->op)) {
            written.insert(base_of(node));
            any_source(node, [&](const ggml_tensor * src) { return read.insert(base_of(src)), false; });
        }
    }
    return move_to_front(miss_op, next, moved);
}

} // namespace

void HybridCache::order_graph(ggml_cgraph * graph) const {
    ggml_tensor ** const nodes = ggml_graph_nodes(graph), ** const end = nodes + ggml_graph_n_nodes(graph);
    int n_awaited = 0;
    for (ggml_tensor ** op = std::find_if(nodes, end, is_miss_op); op != end; op = std::find_if(op + 1, end, is_miss_op)) {
        const DeviceStore & store = *static_cast<const Layer *>(host_steps_of(*op))->store;
        op = put_next_states_first(put_shared_expert_first(op, end), end, store.buft());
        n_awaited = int(op - nodes);
    }
    send_inputs_without_waiting(graph, n_awaited);
}

} // namespace lh
