// A backend may bring a model of the host, which then keeps the time and is told of the engine's work.
// The engine defines the interface and knows no implementation. Real devices bring none.
#pragma once

#include "ggml-backend.h"

namespace lh {

struct HostModel {
    // The engine's own work on the host, which no graph shows. Any thread may report it.
    // Our kernels have multiplied so many bytes of weights with so many tokens.
    virtual void multiplied(ggml_type type, size_t bytes, int n_tokens) = 0;
    virtual void read(size_t bytes) = 0;
    virtual void staged(size_t bytes) = 0; // into pinned memory
    virtual void updated_scores(size_t count) = 0;

    // In seconds.
    virtual double now() = 0;
    // What ran since the last call, as JSON.
    virtual const char * take_timeline() = 0;
    // Of the modelled processor.
    virtual const char * instruction_set() const = 0;

protected:
    ~HostModel() = default;
};

// A backend offers it through ggml_backend_reg_get_proc_address.
using GetHostModel = HostModel * (*)(ggml_backend_reg_t backend);
constexpr const char * GET_HOST_MODEL = "llamahybrid_host_model";

// Null if there is none.
inline ggml_backend_reg_t backend_with_host_model() {
    for (size_t i = 0; i < ggml_backend_reg_count(); ++i) {
        if (ggml_backend_reg_get_proc_address(ggml_backend_reg_get(i), GET_HOST_MODEL)) {
            return ggml_backend_reg_get(i);
        }
    }
    return nullptr;
}

// Null on a real machine.
inline HostModel * host_model() {
    ggml_backend_reg_t backend = backend_with_host_model();
    return backend ? reinterpret_cast<GetHostModel>(ggml_backend_reg_get_proc_address(backend, GET_HOST_MODEL))(backend) : nullptr;
}

} // namespace lh
