// A ggml graph with random inputs, run by our ops on a few threads. Every buffer is of its exact size, for the sanitizers.
#pragma once

#include "cpu/ops/op.hpp"
#include "cpu/ops/rewriter.hpp"
#include "ggml-cpp.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <thread>

inline std::mt19937 generator;

inline int between(int least, int most) { return least + int(generator() % unsigned(most - least + 1)); }
inline int one_of(std::initializer_list<int> values) { return values.begin()[generator() % values.size()]; }
inline float uniform(float least, float most) { return least + (most - least) * float(generator() % 65536) / 65536; }

inline float value_at(const ggml_tensor * t, int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) {
    return t->type == GGML_TYPE_F16 ? ggml_fp16_to_fp32(*lh::element<ggml_fp16_t>(t, i0, i1, i2, i3)) : *lh::element<float>(t, i0, i1, i2, i3);
}

// Element `index`, counted as if the tensor were contiguous.
inline float & flat(const ggml_tensor * t, int64_t index) {
    return *lh::element<float>(t, index % t->ne[0], index / t->ne[0] % t->ne[1], index / t->ne[0] / t->ne[1] % t->ne[2], index / t->ne[0] / t->ne[1] / t->ne[2]);
}

inline std::vector<float> values_of(const ggml_tensor * t) {
    return { static_cast<float *>(t->data), static_cast<float *>(t->data) + ggml_nelements(t) };
}

class Graph {
public:
    explicit Graph(const lh::InstructionSet & of) : set(of) {}

    const lh::InstructionSet & set;
    const ggml_context_ptr owner{ ggml_init({ 1 << 20, nullptr, true }) };
    ggml_context * const ctx = owner.get();

    ggml_tensor * input(ggml_type type, int64_t ne0, int64_t ne1 = 1, int64_t ne2 = 1, int64_t ne3 = 1, float least = -1, float most = 1) {
        ggml_tensor * t = ggml_new_tensor_4d(ctx, type, ne0, ne1, ne2, ne3);
        allocate(t);
        std::vector<float> values(ggml_nelements(t));
        std::generate(values.begin(), values.end(), [&] { return uniform(least, most); });
        if (type != GGML_TYPE_I32) {
            ggml_quantize_chunk(type, values.data(), t->data, 0, ggml_nrows(t), ne0, nullptr);
        }
        return t;
    }

    ggml_tensor * add(ggml_tensor * result) {
        ggml_build_forward_expand(graph_, result);
        return result;
    }

    // Returns the number of nodes that were left to ggml, for which plain loops stand in.
    int run() {
        for (int i = 0; i < ggml_graph_n_nodes(graph_); ++i) {
            allocate(ggml_graph_node(graph_, i));
        }
        lh::Rewrite rewrite(*graph_, set, between(1, 3));
        lh::choose_ops(rewrite);
        int n_left = 0;
        for (int i = rewrite.next(-1); i >= 0; i = rewrite.next(i)) {
            rewrite.replacement(i) ? run_on_threads(*rewrite.replacement(i), rewrite.n_threads) : run_plainly(rewrite.node(i));
            n_left += !rewrite.replacement(i);
        }
        return n_left;
    }

    // Notes the largest error, as a share of `size`.
    void expect(double found, double expected, double size = 1) {
        const double error = std::abs(found - expected) / size;
        worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }

    double worst = 0;

private:
    // What is not written reads as NaN.
    void allocate(ggml_tensor * t) {
        if (t->view_src) {
            t->data = static_cast<char *>(t->view_src->data) + t->view_offs;
        } else {
            t->data = memory_.emplace_back(ggml_nbytes(t), char(0xff)).data();
            t->buffer = host_.get();
        }
    }

    static void run_on_threads(lh::Op & op, int n_threads) {
        std::vector<lh::CacheLine> scratch(lh::divided_up(op.scratch_size, sizeof(lh::CacheLine)));
        std::fill_n(reinterpret_cast<char *>(scratch.data()), op.scratch_size, char(0xff));
        std::vector<std::thread> threads;
        for (int thread = 0; thread < n_threads; ++thread) {
            threads.emplace_back([&, thread] { op.run(thread, reinterpret_cast<char *>(scratch.data())); });
        }
        std::for_each(threads.begin(), threads.end(), [](std::thread & thread) { thread.join(); });
    }

    static void run_plainly(const ggml_tensor * node) {
        for (int64_t i = 0; i < ggml_nelements(node); ++i) {
            switch (node->op) {
                case GGML_OP_CPY:
                case GGML_OP_CONT:     flat(node, i) = flat(node->src[0], i); break;
                case GGML_OP_GET_ROWS: flat(node, i) = value_at(node->src[0], i % node->ne[0], *lh::element<int32_t>(node->src[1], i / node->ne[0])); break;
                case GGML_OP_UNARY:    flat(node, i) = flat(node->src[0], i) / (1 + std::exp(-flat(node->src[0], i))); break;
                default:               return;
            }
        }
    }

    ggml_cgraph * const graph_ = ggml_new_graph(ctx);
    const ggml_backend_buffer_ptr host_{ ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), 64) };
    std::vector<std::vector<char>> memory_;
};
