// What the one device says of itself.
#include "runtime.hpp"

#include <cuda.h>

#include <cstdio>

using namespace cuda_on_cpu;

namespace {

constexpr const char * ONLY_ERROR = "out of memory"; // any other fault ends the process

template <typename T> cudaError_t answer(T * out, T value) {
    *out = value;
    return cudaSuccess;
}

} // namespace

cudaError_t cudaGetDeviceCount(int * count) {
    report_faults();
    return answer(count, 1);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp * properties, int) {
    *properties = {};
    std::strcpy(properties->name, "CUDA on the CPU");
    properties->totalGlobalMem = VRAM_BYTES;
    properties->major = 8;
    properties->minor = 9;
    properties->warpSize = warpSize;
    properties->multiProcessorCount = 36; // an RTX 5060 Ti's
    properties->sharedMemPerBlock = 48 << 10;
    properties->sharedMemPerBlockOptin = MAX_SHARED_BYTES;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char * id, int size, int) {
    std::snprintf(id, size_t(size), "0000:01:00.0");
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int shared_bytes) {
    require(size_t(shared_bytes) <= MAX_SHARED_BYTES, "a kernel asks for too much shared memory");
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int * n_blocks, const void *, int, size_t shared_bytes) {
    return answer(n_blocks, 2 * shared_bytes > MAX_SHARED_BYTES ? 1 : 2);
}

cudaError_t cudaGetDevice(int * device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int * version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int * supported, cudaDeviceAttr, int) { return answer(supported, 0); }
const char * cudaGetErrorString(cudaError_t) { return ONLY_ERROR; }

CUresult cuDeviceGet(CUdevice * device, int) { return CUresult(answer(device, 0)); }
CUresult cuDeviceGetAttribute(int * has_virtual_memory, CUdevice_attribute, CUdevice) { return CUresult(answer(has_virtual_memory, 1)); }
CUresult cuGetErrorString(CUresult, const char ** text) { return CUresult(answer(text, ONLY_ERROR)); }
