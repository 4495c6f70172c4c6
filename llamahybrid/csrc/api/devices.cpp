#include "base/environment.hpp"
#include "base/failure.hpp"
#include "base/host_model.hpp"
#include "llamahybrid.h"
#include "memory/free_vram.hpp"

#include <chrono>
#include <string_view>

namespace {

ggml_backend_reg_t load_backend(const char * utf8_path) {
    ggml_backend_reg_t reg = nullptr;
    lh::logging_failure([&] { reg = ggml_backend_load(utf8_path); });
    return reg;
}

bool shares_ram(ggml_backend_dev_t device) {
#ifdef __aarch64__ // Metal calls Apple's chips discrete GPUs
    if (std::string_view(ggml_backend_dev_name(device)).substr(0, 3) == "MTL") {
        return true;
    }
#endif
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_IGPU;
}

void list_gpu(ggml_backend_dev_t device, lh_device * out, size_t capacity, size_t & count) {
    const auto type = ggml_backend_dev_type(device);
    if ((type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU) && count++ < capacity) {
        lh_device & entry = out[count - 1];
        entry = { device, ggml_backend_dev_name(device), ggml_backend_dev_description(device), 0, 0, shares_ram(device) };
        lh_device_memory(device, &entry.free_bytes, &entry.total_bytes);
    }
}

} // namespace

void lh_load_backends(const char * folder) {
    ggml_backend_load_all_from_path(folder);
}

bool lh_load_gpu_backend(const char * path) {
    ggml_backend_reg_t reg = load_backend(path);
    return reg && ggml_backend_reg_dev_count(reg) > 0;
}

void lh_unload_backend(const char * name) {
    if (ggml_backend_reg_t reg = ggml_backend_reg_by_name(name)) {
        ggml_backend_unload(reg);
    }
}

bool lh_load_emulated_device(const char * library_path) {
    if (ggml_backend_reg_t earlier = lh::backend_with_host_model()) {
        ggml_backend_unload(earlier);
    }
    return lh::environment::emulated_machine().empty() || load_backend(library_path);
}

double lh_now(void) {
    if (lh::HostModel * host = lh::host_model()) {
        return host->now();
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

const char * lh_take_timeline(void) {
    lh::HostModel * host = lh::host_model();
    return host ? host->take_timeline() : nullptr;
}

size_t lh_local_gpus(lh_device * out, size_t capacity) {
    size_t count = 0;
    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
        list_gpu(ggml_backend_dev_get(i), out, capacity, count);
    }
    return count;
}

// The server stays out of the global registry, so that only models that name it use it.
size_t lh_rpc_gpus(const char * endpoint, lh_device * out, size_t capacity) {
    ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
    using AddServer = ggml_backend_reg_t (*)(const char *);
    const auto add_server = rpc ? reinterpret_cast<AddServer>(ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server")) : nullptr;
    ggml_backend_reg_t server = add_server ? add_server(endpoint) : nullptr;
    size_t count = 0;
    for (size_t i = 0; server && i < ggml_backend_reg_dev_count(server); ++i) {
        list_gpu(ggml_backend_reg_dev_get(server, i), out, capacity, count);
    }
    return count;
}
