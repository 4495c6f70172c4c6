// Options, the trace, and the message with which a fault ends the process.
#include "runtime.hpp"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>

namespace cuda_on_cpu {

const char * running_kernel = nullptr;

bool has_option(const char * word) {
    const char * options = std::getenv("CUDA_ON_CPU");
    return options && std::strstr(options, word);
}

void trace(const std::string & line) {
    if (const char * path = std::getenv("CUDA_ON_CPU_TRACE")) {
        std::ofstream(path, std::ios::app) << line << '\n';
    }
}

void fail(const char * reason) {
    std::fprintf(stderr, "CUDA on the CPU: %s\n", reason);
    if (running_kernel) {
        std::fprintf(stderr, "in block %u %u %u, thread %u %u of %s\n", blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, running_kernel);
    }
    std::abort();
}

void require(bool condition, const char * reason) {
    if (!condition) {
        fail(reason);
    }
}

void report_faults() {
    struct sigaction action = {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t * fault, void *) {
        fail(fault->si_code == SEGV_PKUERR ? "the host touched device memory" : "an illegal address");
    };
    sigaction(SIGSEGV, &action, nullptr);
}

} // namespace cuda_on_cpu
