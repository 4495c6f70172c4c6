#include "emulator/host_cpu.hpp"

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "ggml-impl.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <stdexcept>

namespace lh::emulator {

namespace {

// ggml offers no callback around a backend's work, so its entry points are wrapped.
struct Originals {
    decltype(ggml_backend_device_i::init_backend) init_backend;
    decltype(ggml_backend_reg_i::get_proc_address) get_proc_address;
    ggml_backend_set_n_threads_t set_n_threads;
    decltype(ggml_backend_i::graph_compute) graph_compute;
};

Originals originals;
std::atomic<CpuWatcher *> watcher;
thread_local int n_threads_set = 1;

ggml_backend_dev_t cpu_device() {
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (!device) {
        throw std::runtime_error("the CPU backend must be loaded first");
    }
    return device;
}

// It stops before each product with experts, as later nodes may overwrite the ids that its cost depends on.
ggml_status watched_graph_compute(ggml_backend_t backend, ggml_cgraph * graph) {
    CpuWork work;
    ggml_status status = GGML_STATUS_SUCCESS;
    for (ggml_cgraph piece = *graph; status == GGML_STATUS_SUCCESS && piece.nodes < graph->nodes + graph->n_nodes; piece.nodes += piece.n_nodes) {
        const auto selects_experts = [](const ggml_tensor * node) { return node->op == GGML_OP_MUL_MAT_ID; };
        piece.n_nodes = int(std::find_if(piece.nodes + 1, graph->nodes + graph->n_nodes, selects_experts) - piece.nodes);
        std::for_each_n(piece.nodes, piece.n_nodes, [&](const ggml_tensor * node) { work.add_node(node); });
        status = originals.graph_compute(backend, &piece);
    }
    watcher.load()->ran_on_cpu(graph, work);
    return status;
}

ggml_backend_t watched_init_backend(ggml_backend_dev_t device, const char * params) {
    ggml_backend_t backend = originals.init_backend(device, params);
    if (backend) {
        backend->iface.graph_compute = watched_graph_compute;
    }
    return backend;
}

// llama.cpp calls this before every batch.
void watched_set_n_threads(ggml_backend_t backend, int n_threads) {
    watcher.load()->begin_batch();
    n_threads_set = n_threads;
    originals.set_n_threads(backend, n_threads);
}

void * watched_get_proc_address(ggml_backend_reg_t reg, const char * name) {
    return std::strcmp(name, "ggml_backend_set_n_threads") == 0 ? reinterpret_cast<void *>(watched_set_n_threads) : originals.get_proc_address(reg, name);
}

void wrap_cpu_device() {
    static std::once_flag once;
    std::call_once(once, [device = cpu_device()] {
        const ggml_backend_ptr sample(ggml_backend_dev_init(device, nullptr));
        originals = { device->iface.init_backend, device->reg->iface.get_proc_address,
                      reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(device->reg, "ggml_backend_set_n_threads")),
                      sample->iface.graph_compute };
    });
}

} // namespace

int n_host_threads() {
    return n_threads_set;
}

void watch_cpu_backends(CpuWatcher & new_watcher) {
    wrap_cpu_device();
    watcher = &new_watcher;
    cpu_device()->iface.init_backend = watched_init_backend;
    cpu_device()->reg->iface.get_proc_address = watched_get_proc_address;
}

ggml_backend_t unwatched_cpu_backend() {
    wrap_cpu_device();
    return originals.init_backend(cpu_device(), nullptr);
}

void set_threads(ggml_backend_t unwatched, int n_threads) {
    originals.set_n_threads(unwatched, n_threads);
}

} // namespace lh::emulator
