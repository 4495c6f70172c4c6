#include "memory/free_vram.hpp"

#include <algorithm>
#include <cstdint>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace {

// NVIDIA's management library, which comes with the driver. Its functions return 0 on success.
class Nvml {
public:
    Nvml() {
        const auto init = function<int (*)()>("nvmlInit_v2");
        works_ = init && find_card_ && read_memory_ && init() == 0;
    }

    // SIZE_MAX for a card that it does not know.
    size_t free_bytes(const char * pci_bus_id) const {
        void * card = nullptr;
        Memory memory = {};
        return works_ && find_card_(pci_bus_id, &card) == 0 && read_memory_(card, &memory) == 0 ? size_t(memory.free) : SIZE_MAX;
    }

private:
    struct Memory { // nvmlMemory_t
        unsigned long long total, free, used;
    };
    using FindCard = int (*)(const char *, void **);
    using ReadMemory = int (*)(void *, Memory *);

#ifdef _WIN32
    template <typename Function> Function function(const char * name) const {
        return library_ ? reinterpret_cast<Function>(reinterpret_cast<void (*)()>(GetProcAddress(library_, name))) : nullptr;
    }
    HMODULE library_ = LoadLibraryExW(L"nvml.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
#else
    template <typename Function> Function function(const char * name) const {
        return library_ ? reinterpret_cast<Function>(dlsym(library_, name)) : nullptr;
    }
    void * library_ = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
#endif
    FindCard find_card_ = function<FindCard>("nvmlDeviceGetHandleByPciBusId_v2");
    ReadMemory read_memory_ = function<ReadMemory>("nvmlDeviceGetMemoryInfo");
    bool works_ = false;
};

} // namespace

void lh_device_memory(ggml_backend_dev_t device, size_t * free, size_t * total) {
    ggml_backend_dev_props props;
    ggml_backend_dev_get_props(device, &props);
    *free = props.memory_free;
    *total = props.memory_total;
    // With unified memory, CUDA gives the free RAM on purpose.
    if (props.type == GGML_BACKEND_DEVICE_TYPE_GPU && props.device_id && *free <= *total) {
        static const Nvml nvml;
        *free = (std::min)(*free, nvml.free_bytes(props.device_id));
    }
}
