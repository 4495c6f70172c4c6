// Tensors on one backend, and the time that graphs over them take.
#pragma once

#include "ggml-cpp.h"
#include "llamahybrid.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

namespace lh {

template <typename Work> double least_seconds(int n_tries, Work work) {
    double least = std::numeric_limits<double>::infinity();
    for (int attempt = 0; attempt < n_tries; ++attempt) {
        const double start = lh_now();
        work();
        least = std::min(least, lh_now() - start);
    }
    return least;
}

class Workload {
public:
    explicit Workload(ggml_backend_dev_t device) :
        backend_(ggml_backend_dev_init(device, nullptr)),
        ctx_(ggml_init({ 4 * GGML_DEFAULT_GRAPH_SIZE * ggml_tensor_overhead() + 8 * ggml_graph_overhead(), nullptr, /* no_alloc */ true })) {
        if (!backend_) {
            throw std::runtime_error("the device cannot be opened");
        }
    }

    static Workload on_cpu(int n_threads) {
        ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
        Workload workload(cpu);
        void * set = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_set_n_threads");
        reinterpret_cast<ggml_backend_set_n_threads_t>(set)(workload.backend(), n_threads);
        return workload;
    }

    ggml_backend_t backend() const { return backend_.get(); }
    ggml_context * ctx() const { return ctx_.get(); }

    ggml_cgraph * graph_of(ggml_tensor * result) const {
        ggml_cgraph * graph = ggml_new_graph(ctx());
        ggml_build_forward_expand(graph, result);
        return graph;
    }

    // Once all the tensors exist. They start as zeros.
    void allocate() {
        buffer_.reset(ggml_backend_alloc_ctx_tensors(ctx(), backend()));
        if (!buffer_) {
            throw std::runtime_error("out of memory");
        }
        ggml_backend_buffer_clear(buffer_.get(), 0);
    }

    double seconds(ggml_cgraph * graph, int n_tries) const {
        return least_seconds(n_tries, [&] { ggml_backend_graph_compute(backend(), graph); });
    }

private:
    ggml_backend_ptr backend_;
    ggml_context_ptr ctx_;
    ggml_backend_buffer_ptr buffer_;
};

} // namespace lh
