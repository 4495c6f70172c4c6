#include "cpu/kernel_choice.hpp"

#include "base/environment.hpp"
#include "base/host_model.hpp"
#include "cpu/cpu_backend.hpp"
#include "cpu/kernels/instruction_sets.hpp"

#include <algorithm>
#include <stdexcept>

namespace lh {

namespace {

const ggml_type_traits_cpu & traits(ggml_type type) {
    static const auto get = LH_CPU_FUNCTION(ggml_get_type_traits_cpu);
    return *get(type);
}

void dot_with_ggml(const Rows & rows, const void * const * packed, int n_inputs, float * out) {
    const ggml_vec_dot_t dot = traits(rows.type).vec_dot;
    for (int64_t row = 0; row < rows.count; ++row) {
        for (int i = 0; i < n_inputs; ++i) {
            dot(int(rows.width), &out[i * rows.count + row], 0, rows.data + row * rows.stride, 0, packed[i], 0, 1);
        }
    }
}

} // namespace

RowKernel ggml_row_kernel(ggml_type type) {
    if (!traits(type).vec_dot) {
        return {};
    }
    return { traits(traits(type).vec_dot_type).from_float, dot_with_ggml };
}

RowKernel kernel_for(const InstructionSet & set, ggml_type type) {
    return set.own(type).dot ? set.own(type) : ggml_row_kernel(type);
}

InstructionSet chosen_instruction_set() {
    static const std::vector<InstructionSet> sets = [] {
        std::vector<InstructionSet> all = instruction_sets();
        all.push_back({ "llama.cpp", [](ggml_type) { return RowKernel{}; }, nullptr });
        return all;
    }();
    const auto find = [](const std::string & name) { return std::find_if(sets.begin(), sets.end(), [&](const InstructionSet & set) { return set.name == name; }); };
    const std::string name = environment::cpu_kernels();
    if (name.empty()) {
        const HostModel * host = host_model();
        const auto modelled = host ? find(host->instruction_set()) : sets.end();
        return modelled == sets.end() ? sets.front() : *modelled;
    }
    if (find(name) == sets.end()) {
        std::string names;
        for (const InstructionSet & set : sets) {
            names += (names.empty() ? "" : ", ") + std::string(set.name);
        }
        throw std::runtime_error("LLAMAHYBRID_CPU_KERNELS is '" + name + "', and this processor has " + names);
    }
    return *find(name);
}

} // namespace lh
