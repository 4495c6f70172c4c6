// What the host's work costs, in seconds of one thread of the reference core (see cpu/kernel_rates.hpp).
// It is counted and never timed, so that a modelled figure repeats. benchmarks/host_rates.py checks each rate.
#pragma once

#include "emulator/machine.hpp"
#include "ggml.h"

namespace lh::emulator {

constexpr double BATCH_SECONDS = 130 * MICRO;  // llama_decode and its caller, around a graph that is reused
constexpr double NEW_NODE_SECONDS = 400 * NANO;// building, splitting and allocating a graph
constexpr double LOGIT_SECONDS = 2.7 * NANO;   // sampling
constexpr double SCORE_SECONDS = 3.5 * NANO;   // the hybrid cache's policy

// How many times as fast as the reference core the machine's cores are.
double core_speed(const Machine & machine);

// The work of one of the CPU's splits.
struct CpuWork {
    double shared_seconds = 0; // which the threads divide among them
    double serial_seconds = 0;
    size_t weight_bytes = 0;   // from RAM
    double ram_share = 0;      // of its bandwidth, if not that of llama.cpp's ops

    void add_product(ggml_type type, size_t bytes, int n_tokens, bool fused);
    // Our own ops report their work through HostModel.
    void add_node(const ggml_tensor * node);
};

} // namespace lh::emulator
