// What our ops for the CPU backend share. Each takes the place of nodes of a graph that is about to run.
#pragma once

#include "cpu/kernels/row_kernel.hpp"
#include "graph/views.hpp"

#include <memory>
#include <optional>
#include <vector>

namespace lh {

// It lives for one run of its graph.
struct Op {
    virtual ~Op() = default;
    // Called once by each thread. `scratch` is aligned to a cache line, and is the same for all of them.
    virtual void run(int thread, char * scratch) = 0;

    size_t scratch_size = 0;
};

// A graph, and what will run in place of its nodes.
class Rewrite {
public:
    Rewrite(const ggml_cgraph & graph, const InstructionSet & set, int n_threads);

    const InstructionSet & set;
    const int n_threads;

    int n_nodes() const { return int(ops_.size()); }
    ggml_tensor * node(int index) const;
    // False for a view, an empty node, and one that has been dropped.
    bool computes(int index) const { return computes_[index]; }
    // The next node that computes, or -1.
    int next(int index) const;
    // The nodes that read this one, directly or through views. Nothing if it may also be read
    // outside of this graph, which can be a piece of a larger one.
    std::optional<std::vector<int>> readers(int index) const;

    void replace(int index, std::unique_ptr<Op> op) { ops_[index] = std::move(op); }
    void drop(int index) { computes_[index] = false; }
    Op * replacement(int index) const { return ops_[index].get(); }

private:
    const ggml_cgraph & graph_;
    std::vector<std::unique_ptr<Op>> ops_;
    std::vector<bool> computes_;
};

// Each looks at a node of its kind, and leaves it to ggml unless it has a faster way to the same result.
void rewrite_mul_mat(Rewrite & rewrite, int index);
void rewrite_flash_attention(Rewrite & rewrite, int index);
void rewrite_delta_net(Rewrite & rewrite, int index);
void rewrite_convolution(Rewrite & rewrite, int index); // from its concat

template <typename T> T * element(const ggml_tensor * tensor, int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) {
    return reinterpret_cast<T *>(static_cast<char *>(tensor->data) + i0 * tensor->nb[0] + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

constexpr int64_t divided_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

} // namespace lh
