// What LLAMAHYBRID_EMULATE describes. Rates are in GB/s, times in microseconds.
#pragma once

#include <string>

namespace lh::emulator {

enum class Order { UPLOADS_FIRST, COMPUTE_FIRST, MIXED };

struct Machine {
    std::string name;
    double vram_mib = 0, vram_gbps = 0, tflops = 0, kernel_us = 0;
    double pcie_gbps = 0, pcie_us = 0, pageable_gbps = 0, pageable_share = 0, copy_engines = 2;
    double launch_us = 0, replay_us = 0, call_us = 0, wait_us = 0, wake_us = 0;
    double ram_gbps = 0, fused_ram_share = 0, stock_ram_share = 0, cpu_threads = 0, core_gbps = 0;

    Order order = Order::UPLOADS_FIRST;
    double seed = 0, devices = 1, events = 1, pinned = 1, pinned_mib = 1e12, timeline = 0, skip_prompts = 0;
};

// "<machine>[,key=value...]". Throws, naming what it does not understand.
Machine parse_machine(const std::string & spec);

constexpr double TERA = 1e12, GIGA = 1e9, MICRO = 1e-6, NANO = 1e-9;

} // namespace lh::emulator
