#include "row_kernel.hpp"

#include "cpu_backend.hpp"

#include <array>
#include <cstring>
#include <string>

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

RowKernel best_kernel(ggml_type type) {
#ifdef LLAMAHYBRID_AVX2
    int n_needed_features = 0;
    ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
    const auto get_features = reinterpret_cast<ggml_backend_get_features_t>(ggml_backend_reg_get_proc_address(cpu, "ggml_backend_get_features"));
    for (const ggml_backend_feature * feature = get_features(cpu); feature->name; ++feature) {
        const std::string name = feature->name;
        n_needed_features += name == "AVX2" || name == "FMA" || name == "F16C";
    }
    if (n_needed_features == 3 && avx2_row_kernel(type).dot) {
        return avx2_row_kernel(type);
    }
#endif
    return ggml_row_kernel(type);
}

} // namespace

RowKernel ggml_row_kernel(ggml_type type) {
    if (!traits(type).vec_dot) {
        return {};
    }
    return { traits(traits(type).vec_dot_type).from_float, dot_with_ggml };
}

const RowKernel & row_kernel(ggml_type type) {
    static const auto kernels = [] {
        std::array<RowKernel, GGML_TYPE_COUNT> all;
        for (size_t i = 0; i < all.size(); ++i) {
            all[i] = best_kernel(ggml_type(i));
        }
        return all;
    }();
    return kernels[type];
}

} // namespace lh
