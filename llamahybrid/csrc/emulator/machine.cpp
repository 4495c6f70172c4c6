#include "emulator/machine.hpp"

#include <cmath>
#include <locale>
#include <map>
#include <sstream>
#include <stdexcept>

namespace lh::emulator {

namespace {

constexpr const char * MACHINES =
#include "machines.inc"
    ;

struct Key {
    double Machine::* field;
    double least;
    double most = 1e9;
};

constexpr double POSITIVE = 1e-3;

const std::map<std::string, Key> KEYS = {
    { "vram_mib", { &Machine::vram_mib, 1 } },
    { "vram_gbps", { &Machine::vram_gbps, POSITIVE } },
    { "tflops", { &Machine::tflops, POSITIVE } },
    { "kernel_us", { &Machine::kernel_us, 0 } },
    { "link_gbps", { &Machine::pcie_gbps, POSITIVE } },
    { "link_us", { &Machine::pcie_us, 0 } },
    { "pageable_gbps", { &Machine::pageable_gbps, POSITIVE } },
    { "pageable_share", { &Machine::pageable_share, POSITIVE, 1 } },
    { "copy_engines", { &Machine::copy_engines, 1, 2 } },
    { "launch_us", { &Machine::launch_us, 0 } },
    { "replay_us", { &Machine::replay_us, 0 } },
    { "call_us", { &Machine::call_us, 0 } },
    { "wait_us", { &Machine::wait_us, 0 } },
    { "wake_us", { &Machine::wake_us, 0 } },
    { "ram_gbps", { &Machine::ram_gbps, POSITIVE } },
    { "fused_ram_share", { &Machine::fused_ram_share, POSITIVE, 1 } },
    { "stock_ram_share", { &Machine::stock_ram_share, POSITIVE } },
    { "cpu_threads", { &Machine::cpu_threads, 1 } },
    { "core_gbps", { &Machine::core_gbps, POSITIVE } },
    { "seed", { &Machine::seed, 0 } },
    { "devices", { &Machine::devices, 1, 8 } },
    { "events", { &Machine::events, 0, 1 } },
    { "pinned", { &Machine::pinned, 0, 1 } },
    { "pinned_mib", { &Machine::pinned_mib, 0 } },
    { "timeline", { &Machine::timeline, 0, 1 } },
    { "skip_prompts", { &Machine::skip_prompts, 0, 1 } },
};

const std::map<std::string, Order> ORDERS = {
    { "uploads-first", Order::UPLOADS_FIRST },
    { "compute-first", Order::COMPUTE_FIRST },
    { "mixed", Order::MIXED },
};

template <typename Map> const auto & look_up(const Map & known, const std::string & name, const std::string & what) {
    const auto found = known.find(name);
    if (found == known.end()) {
        std::string names;
        for (const auto & entry : known) {
            names += (names.empty() ? "" : ", ") + entry.first;
        }
        throw std::invalid_argument("unknown " + what + " '" + name + "'; known: " + names);
    }
    return found->second;
}

void apply_setting(Machine & machine, const std::string & setting) {
    const size_t equals = setting.find('=');
    const std::string name = setting.substr(0, equals), text = equals == std::string::npos ? "" : setting.substr(equals + 1);
    if (name == "order") {
        machine.order = look_up(ORDERS, text, "order");
        return;
    }
    const Key & key = look_up(KEYS, name, "key");
    std::istringstream in(text);
    in.imbue(std::locale::classic());
    double value = 0;
    if (!(in >> value) || !in.eof() || value < key.least || value > key.most) {
        throw std::invalid_argument("'" + text + "' is not a possible value for " + name);
    }
    machine.*key.field = value;
}

std::map<std::string, Machine> read_machines() {
    std::map<std::string, Machine> machines;
    std::istringstream lines(MACHINES);
    std::string name;
    for (std::string line; std::getline(lines, line);) {
        std::istringstream words(line.substr(0, line.find('#')));
        for (std::string word; words >> word;) {
            if (line[0] == ' ') {
                apply_setting(machines[name], word);
            } else {
                std::string base;
                machines[word] = words >> base ? machines.at(base) : Machine();
                name = machines[word].name = word;
            }
        }
    }
    return machines;
}

} // namespace

Machine parse_machine(const std::string & spec) {
    std::istringstream parts(spec);
    std::string part;
    std::getline(parts, part, ',');
    const auto machines = read_machines();
    Machine machine = look_up(machines, part, "machine");
    while (std::getline(parts, part, ',')) {
        apply_setting(machine, part);
    }
    return machine;
}

} // namespace lh::emulator
