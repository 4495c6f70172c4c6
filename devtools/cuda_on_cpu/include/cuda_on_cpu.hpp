// What translated kernels call. Each CUDA thread is a fiber, and a warp's fibers take turns between its exchanges.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>

#pragma GCC visibility push(hidden)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace cuda_on_cpu {

[[noreturn]] void fail(const char * reason);

// Launches

struct Geometry {
    Geometry(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr) :
        grid(grid), block(block), shared_bytes(shared_bytes), stream(stream) {}

    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
};

// A kernel with its arguments. std::function would double the time to compile.
struct Kernel {
    void (*call)(const void * closure);
    const void * closure;
    size_t closure_size;
};

void submit(const Geometry & geometry, Kernel kernel);

template <typename Function, typename... Arguments> void launch(const Geometry & geometry, Function function, Arguments... arguments) {
    const auto closure = [=] { function(arguments...); };
    submit(geometry, { [](const void * copy) { (*static_cast<decltype(&closure)>(copy))(); }, &closure, sizeof(closure) });
}

// While this is set, a kernel only says what it is.
extern const char ** wanted_name;
#define CUDA_ON_CPU_NAME_KERNEL \
    if (cuda_on_cpu::wanted_name) return (void) (*cuda_on_cpu::wanted_name = __PRETTY_FUNCTION__)

// Blocks and warps

struct Exchange {
    uint32_t words[warpSize][6]; // by lane
    uint32_t lanes;              // those that took part, as bits
};

extern char * shared_memory;
extern int lane;
extern Exchange * outgoing;

// Publishes outgoing->words[lane], and waits for the rest of the warp.
const Exchange & exchange();
void wait_for_block();

template <typename T> const Exchange & exchange(const T & value) {
    static_assert(sizeof(T) <= sizeof(Exchange::words[0]));
    std::memcpy(outgoing->words[lane], &value, sizeof(T));
    return exchange();
}

template <typename T> T shuffle(T value, int from_lane) {
    if (const Exchange & all = exchange(value); all.lanes >> from_lane & 1) {
        std::memcpy(&value, all.words[from_lane], sizeof(T));
    }
    return value;
}

template <typename T> uint32_t bits_of(T value) {
    static_assert(sizeof(T) == sizeof(uint32_t));
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof(bits));
    return bits;
}

// PTX: cp.async, ldmatrix, movmatrix and mma

void copy_async(unsigned shared_offset, const void * source);
void commit_copies();
void wait_for_copies(int n_groups_left);

enum class Mma { S8_K16, S8_K32, F16_TO_F16, F16_TO_F32, BF16_TO_F32, TF32 };

void load_matrices(std::initializer_list<void *> fragments, const void * row, bool transposed);
uint32_t transpose_matrix(uint32_t fragment);
void multiply_matrices(Mma kind, std::initializer_list<void *> sums, std::initializer_list<uint32_t> a_then_b);

} // namespace cuda_on_cpu

#pragma GCC visibility pop
