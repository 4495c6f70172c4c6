// Device memory, pinned memory and copies. Device memory starts as NaNs, and pages that fault surround it.
#include "runtime.hpp"

#include <cuda.h>
#include <sys/mman.h>

#include <map>
#include <memory>
#include <utility>

namespace cuda_on_cpu {

namespace {

constexpr size_t PAGE = 4096, GRANULE = 2 << 20, ALIGNMENT = 256;
constexpr size_t STAGED_AT_ONCE = 64 << 10; // CUDA copies this much pageable memory aside and returns

struct Allocations : std::map<char *, size_t> {
    bool hold(const void * memory, size_t size) const {
        char * start = static_cast<char *>(const_cast<void *>(memory));
        const auto after = upper_bound(start);
        return after != begin() && start + size <= std::prev(after)->first + std::prev(after)->second;
    }

    size_t remove(void * memory) {
        const auto entry = extract(static_cast<char *>(memory));
        require(!entry.empty(), "memory is freed that was not allocated");
        return entry.mapped();
    }
};

auto & on_device = *new Allocations, & pinned = *new Allocations;
size_t used_bytes = 0;
cudaError_t last_error = cudaSuccess;
const int DEVICE_KEY = pkey_alloc(0, PKEY_DISABLE_ACCESS); // -1 without protection keys

size_t round_up(size_t size, size_t unit) {
    return (size + unit - 1) / unit * unit;
}

char * map_pages(size_t size, int access) {
    return static_cast<char *>(mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

void open_to_device(char * pages, size_t size) {
    pkey_mprotect(pages, size, PROT_READ | PROT_WRITE, DEVICE_KEY);
    if (!has_option("dry")) {
        const DeviceAccess access;
        std::memset(pages, 0xff, size);
    }
}

bool take_vram(size_t size) {
    const bool fits = used_bytes + size <= VRAM_BYTES;
    used_bytes += fits ? size : 0;
    return fits;
}

} // namespace

DeviceAccess::DeviceAccess() : earlier_rights_(DEVICE_KEY < 0 ? 0 : pkey_get(DEVICE_KEY)) {
    pkey_set(DEVICE_KEY, 0);
}

DeviceAccess::~DeviceAccess() {
    pkey_set(DEVICE_KEY, unsigned(earlier_rights_));
}

} // namespace cuda_on_cpu

using namespace cuda_on_cpu;

cudaError_t cudaGetLastError() {
    return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaMemGetInfo(size_t * free, size_t * total) {
    const auto lock = lock_device();
    *total = VRAM_BYTES;
    *free = VRAM_BYTES - used_bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void ** memory, size_t size) {
    const auto lock = lock_device();
    if (!take_vram(round_up(size, GRANULE))) {
        return last_error = cudaErrorMemoryAllocation;
    }
    const size_t span = round_up(size, PAGE);
    char * pages = map_pages(span + 2 * GRANULE, PROT_NONE) + GRANULE;
    open_to_device(pages, span);
    char * start = pages + span - round_up(size, ALIGNMENT); // so that a read past its end faults
    on_device[start] = size;
    *memory = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void * memory) {
    const auto lock = lock_device();
    if (memory) {
        finish_all();
        const size_t size = on_device.remove(memory);
        used_bytes -= round_up(size, GRANULE);
        munmap(static_cast<char *>(memory) - uintptr_t(memory) % PAGE - GRANULE, round_up(size, PAGE) + 2 * GRANULE);
    }
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void * memory, size_t size, unsigned) {
    const auto lock = lock_device();
    pinned[static_cast<char *>(memory)] = size;
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void * memory) {
    const auto lock = lock_device();
    finish_all();
    pinned.remove(memory);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void ** memory, size_t size) {
    *memory = map_pages(size + 1, PROT_READ | PROT_WRITE);
    return cudaHostRegister(*memory, size, 0);
}

cudaError_t cudaFreeHost(void * memory) {
    const auto lock = lock_device();
    finish_all();
    munmap(memory, pinned.remove(memory) + 1);
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void ** device, void * host, unsigned) {
    *device = host;
    return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void * to, size_t to_pitch, const void * from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
    const auto lock = lock_device();
    if (width == 0 || height == 0) {
        return cudaSuccess;
    }
    const bool uploads = kind == cudaMemcpyHostToDevice, downloads = kind == cudaMemcpyDeviceToHost;
    const size_t to_size = to_pitch * (height - 1) + width, from_size = from_pitch * (height - 1) + width;
    require(on_device.hold(to, to_size) != downloads && on_device.hold(from, from_size) != uploads, "a copy leaves its allocation, or has the wrong kind");
    const bool pageable = uploads ? !pinned.hold(from, from_size) : downloads && !pinned.hold(to, to_size);
    require(!pageable || !is_capturing(stream), "a graph has a copy of pageable memory");

    std::shared_ptr<std::string> staged;
    if (pageable && uploads && from_size <= STAGED_AT_ONCE) {
        staged = std::make_shared<std::string>(static_cast<const char *>(from), from_size);
    }
    // In a dry run device memory is never written, so the host reads zeros, which are valid ids.
    const size_t n_rows = has_option("dry") && !downloads ? 0 : height;
    enqueue(stream, (uploads ? "upload " : downloads ? "download " : "copy ") + std::to_string(width * height), [=] {
        const char * source = staged ? staged->data() : static_cast<const char *>(from);
        for (size_t row = 0; row < n_rows; ++row) {
            std::memmove(static_cast<char *>(to) + row * to_pitch, source + row * from_pitch, width);
        }
    });
    if (pageable && !staged) {
        finish(stream);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void * to, const void * from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy2DAsync(to, size, from, size, size, 1, kind, stream);
}

cudaError_t cudaMemsetAsync(void * memory, int value, size_t size, cudaStream_t stream) {
    const auto lock = lock_device();
    require(size == 0 || on_device.hold(memory, size), "a memset leaves its allocation");
    enqueue(stream, "memset " + std::to_string(size), [=, n = has_option("dry") ? 0 : size] { std::memset(memory, value, n); });
    return cudaSuccess;
}

cudaError_t cudaMemset(void * memory, int value, size_t size) {
    return cudaMemsetAsync(memory, value, size, nullptr);
}

// The driver's virtual memory, in which ggml-cuda's pool grows.

CUresult cuMemGetAllocationGranularity(size_t * granule, const CUmemAllocationProp *, CUmemAllocationGranularity_flags) {
    *granule = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr * address, size_t size, size_t, CUdeviceptr, unsigned long long) {
    *address = CUdeviceptr(map_pages(size, PROT_NONE));
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    munmap(reinterpret_cast<void *>(address), size);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *, size_t size, const CUmemAllocationProp *, unsigned long long) {
    const auto lock = lock_device();
    return take_vram(size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle, unsigned long long) {
    const auto lock = lock_device();
    char * pages = reinterpret_cast<char *>(address);
    open_to_device(pages, size);
    const bool extends = on_device.hold(pages - 1, 1);
    (extends ? std::prev(on_device.upper_bound(pages))->second : on_device[pages]) += size;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t) {
    const auto lock = lock_device();
    finish_all();
    used_bytes -= on_device.remove(reinterpret_cast<void *>(address));
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) {
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) {
    return CUDA_SUCCESS;
}
