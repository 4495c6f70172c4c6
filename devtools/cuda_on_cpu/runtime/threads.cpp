// Runs a kernel: its blocks one after another, and a block's threads as fibers.
#include "runtime.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

// swapcontext makes a system call, and a token of a real model takes millions of switches.
extern "C" void cuda_on_cpu_switch(void ** saved_stack, void * next_stack);
constexpr int N_SAVED_REGISTERS = 6;
asm(R"(
    .pushsection .text
    .globl cuda_on_cpu_switch
    .hidden cuda_on_cpu_switch
cuda_on_cpu_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace cuda_on_cpu {

const char ** wanted_name;
char * shared_memory;
int lane;
Exchange * outgoing;

namespace {

constexpr size_t STACK_BYTES = (256 << 10) + 320; // not a power of two, or all the stacks would share cache sets
constexpr size_t SHARED_AREA_BYTES = 128 << 10, SHARED_ALIGNMENT = 1024;
constexpr size_t COPY_BYTES = 16;

struct PendingCopy {
    char * to;
    const void * from;
    int group;
};

struct Fiber {
    void * stack;
    uint3 index;
    bool at_barrier;
    int n_copy_groups;
    std::vector<PendingCopy> copies;
};

Fiber fibers[MAX_BLOCK_THREADS], * warp, * current;
uint32_t lanes_to_run;
const Exchange * incoming;
void * scheduler_stack;
Kernel running;

char * reserve(size_t size) {
    return static_cast<char *>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

void run_next_lane(void ** saved_stack) {
    if (lanes_to_run == 0) {
        cuda_on_cpu_switch(saved_stack, scheduler_stack);
        return;
    }
    lane = std::countr_zero(lanes_to_run);
    lanes_to_run &= lanes_to_run - 1;
    current = warp + lane;
    threadIdx = current->index;
    cuda_on_cpu_switch(saved_stack, current->stack);
}

void run_thread() {
    running.call(running.closure);
    run_next_lane(&current->stack);
}

// Until each of its threads has ended or reached the next barrier. Returns whether any had not ended before.
bool run_warp(Fiber * first, int n_threads) {
    static Exchange exchanges[2]; // lanes read the last one while they fill the next
    warp = first;
    uint32_t lanes = 0;
    for (int i = 0; i < n_threads; ++i) {
        lanes |= uint32_t(first[i].at_barrier) << i;
        first[i].at_barrier = false;
    }
    const bool has_run = lanes != 0;
    for (int side = 0; lanes != 0; side ^= 1) {
        outgoing = &exchanges[side];
        outgoing->lanes = 0;
        lanes_to_run = lanes;
        run_next_lane(&scheduler_stack);
        incoming = outgoing;
        lanes = incoming->lanes;
    }
    return has_run;
}

void run_block(int n_threads) {
    static char * const stacks = reserve(STACK_BYTES * MAX_BLOCK_THREADS);
    for (int thread = 0; thread < n_threads; ++thread) {
        void ** return_address = reinterpret_cast<void **>(stacks + STACK_BYTES * (thread + 1)) - 2;
        *return_address = reinterpret_cast<void *>(run_thread);
        Fiber & fiber = fibers[thread];
        fiber.stack = return_address - N_SAVED_REGISTERS;
        fiber.at_barrier = true;
        fiber.n_copy_groups = 0;
        fiber.copies.clear();
    }
    for (bool alive = true; alive;) {
        alive = false;
        for (int first = 0; first < n_threads; first += warpSize) {
            alive |= run_warp(fibers + first, std::min(warpSize, n_threads - first));
        }
    }
}

// It starts as NaNs, and ends shortly before a page that faults.
char * fresh_shared_memory(size_t size) {
    static char * const end = [] {
        char * guard = reserve(2 * SHARED_AREA_BYTES) + SHARED_AREA_BYTES;
        mprotect(guard, SHARED_AREA_BYTES, PROT_NONE);
        return guard;
    }();
    char * start = end - (size / SHARED_ALIGNMENT + 2) * SHARED_ALIGNMENT;
    std::fill(start, end, char(0xff));
    return start;
}

void run_grid(const Geometry & geometry, Kernel kernel) {
    running = kernel;
    gridDim = geometry.grid;
    blockDim = geometry.block;
    shared_memory = fresh_shared_memory(geometry.shared_bytes);
    const unsigned n_threads = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned thread = 0; thread < n_threads; ++thread) {
        fibers[thread].index = { thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / (blockDim.x * blockDim.y) };
    }
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
                run_block(int(n_threads));
            }
        }
    }
}

bool is_possible(const Geometry & geometry) {
    const dim3 grid = geometry.grid, block = geometry.block;
    const size_t n_threads = size_t(block.x) * block.y * block.z;
    return n_threads > 0 && n_threads <= MAX_BLOCK_THREADS && block.z <= 64 && std::min({ grid.x, grid.y, grid.z }) > 0 &&
           grid.x < 1u << 31 && std::max(grid.y, grid.z) < 1u << 16 && geometry.shared_bytes <= MAX_SHARED_BYTES;
}

// GCC gives "void name(parameters) [with int J = 8; ...]". The parameters say nothing new.
std::string short_name(const std::string & signature) {
    const size_t parameters = signature.find('('), start = signature.rfind(' ', parameters) + 1, arguments = signature.find(" [with ");
    return signature.substr(start, parameters - start) + (arguments == std::string::npos ? "" : signature.substr(arguments));
}

const char * signature_of(Kernel kernel) {
    const char * signature = nullptr;
    wanted_name = &signature;
    kernel.call(kernel.closure);
    wanted_name = nullptr;
    return signature;
}

} // namespace

void submit(const Geometry & geometry, Kernel kernel) {
    const auto lock = lock_device();
    const char * signature = signature_of(kernel);
    const dim3 grid = geometry.grid;
    const std::string description = std::to_string(grid.x) + "x" + std::to_string(grid.y) + "x" + std::to_string(grid.z) + " " + short_name(signature);
    require(is_possible(geometry), ("an impossible launch: " + description).c_str());

    constexpr std::align_val_t ALIGNMENT{ 64 };
    const std::shared_ptr<void> closure(operator new(kernel.closure_size, ALIGNMENT), [](void * memory) { operator delete(memory, ALIGNMENT); });
    kernel.closure = std::memcpy(closure.get(), kernel.closure, kernel.closure_size);
    enqueue_kernel(geometry.stream, description, [geometry, kernel, signature, closure] {
        rounds_to_tf32 = !has_option("exact");
        running_kernel = signature;
        run_grid(geometry, kernel);
        running_kernel = nullptr;
    });
}

const Exchange & exchange() {
    outgoing->lanes |= 1u << lane;
    run_next_lane(&current->stack);
    return *incoming;
}

void wait_for_block() {
    current->at_barrier = true;
    run_next_lane(&current->stack);
}

void copy_async(unsigned shared_offset, const void * source) {
    char * target = shared_memory + int(shared_offset); // static shared memory may lie before it
    require((uintptr_t(source) | uintptr_t(target)) % COPY_BYTES == 0, "cp.async is misaligned");
    current->copies.push_back({ target, source, current->n_copy_groups });
}

void commit_copies() {
    ++current->n_copy_groups;
}

// The bytes arrive only now, so a missing wait shows.
void wait_for_copies(int n_groups_left) {
    auto copy = current->copies.begin();
    for (; copy != current->copies.end() && copy->group < current->n_copy_groups - n_groups_left; ++copy) {
        std::memcpy(copy->to, copy->from, COPY_BYTES);
    }
    current->copies.erase(current->copies.begin(), copy);
}

} // namespace cuda_on_cpu
