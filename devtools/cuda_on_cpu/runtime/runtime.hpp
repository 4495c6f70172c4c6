// What the parts of the runtime share.
#pragma once

#include "cuda_on_cpu.hpp"

#include <functional>
#include <mutex>
#include <string>

namespace cuda_on_cpu {

// An 8 GB Ada card.
constexpr size_t VRAM_BYTES = size_t(8) << 30;
constexpr size_t MAX_SHARED_BYTES = 99 << 10;
constexpr unsigned MAX_BLOCK_THREADS = 1024;

// diagnostics.cpp

// Whether the variable CUDA_ON_CPU has this word. It is read at every call, so that a test can change it.
bool has_option(const char * word);
// Appends a line to the file that CUDA_ON_CPU_TRACE names, if it is set.
void trace(const std::string & line);
void require(bool condition, const char * reason);
void report_faults();
extern const char * running_kernel;

// streams.cpp

// Every function of the API holds this.
std::unique_lock<std::recursive_mutex> lock_device();
// The work runs as late as the API allows.
void enqueue(cudaStream_t stream, const std::string & description, std::function<void()> work);
void enqueue_kernel(cudaStream_t stream, const std::string & description, std::function<void()> work);
bool is_capturing(cudaStream_t stream);
void finish(cudaStream_t stream);
void finish_all();

// memory.cpp

// Device memory faults unless one of these exists on the thread, where the processor has protection keys.
class DeviceAccess {
public:
    DeviceAccess();
    ~DeviceAccess();

private:
    int earlier_rights_;
};

// tensor_cores.cpp

extern bool rounds_to_tf32;

} // namespace cuda_on_cpu
