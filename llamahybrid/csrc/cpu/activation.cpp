#include "cpu/activation.hpp"

#include "cpu/kernels/instruction_sets.hpp"

#include <algorithm>
#include <cstring>

namespace lh {

namespace {

// Without branches or calls, so that the loops below are vectorised. Its relative error is about 2e-7.
inline float exponential(float x) {
    constexpr float LOG2_E = 1.44269504f, LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
    x = x > -87.0f ? x : -87.0f;
    x = x < 87.0f ? x : 87.0f;
    const int32_t biased_power = int32_t(x * LOG2_E + 127.5f), bits = biased_power << 23;
    const float power = float(biased_power - 127), rest = x - power * LN2_HIGH - power * LN2_LOW;
    float scale;
    std::memcpy(&scale, &bits, sizeof(scale));
    const float square = rest * rest; // in three parts, which run side by side
    const float high = 1.0f / 24 + rest * (1.0f / 120) + square * (1.0f / 720);
    return scale * (1 + (rest + square * (1.0f / 2 + rest * (1.0f / 6)) + square * square * high));
}

inline float sigmoid(float x) {
    return 1 / (1 + exponential(-x));
}

inline float gelu(float x) {
    return x * sigmoid(2 * 0.7978845608f * x * (1 + 0.044715f * x * x));
}

} // namespace

void Activation::apply(const float * gate, const float * up, float * out, int64_t n) const {
    static const std::vector<InstructionSet> sets = instruction_sets();
    if (kind == SILU && gate && n % FLOAT_KERNEL_STEP == 0 && !sets.empty()) {
        return sets.front().floats->gated_silu(gate, up, out, n);
    }
    const auto each = [&](auto f) {
        for (int64_t i = 0; gate && i < n; ++i) {
            out[i] = f(gate[i], up[i]);
        }
        for (int64_t i = 0; !gate && i < n; ++i) {
            out[i] = f(up[i], 1.0f);
        }
    };
    const auto clamp = [&](float x) { return std::clamp(x, -limit, limit); };
    switch (kind) {
        case SILU:            return each([&](float g, float u) { return g * sigmoid(g) * u; });
        case SILU_OF_CLAMPED: return each([&](float g, float u) { g = std::min(g, limit); return g * sigmoid(g) * clamp(u); });
        case CLAMPED_SILU:    return each([&](float g, float u) { return std::min(g * sigmoid(g), limit) * clamp(u); });
        case SWIGLU_OAI:      return each([&](float g, float u) { g = std::min(g, limit); return g * sigmoid(1.702f * g) * (clamp(u) + 1); });
        case GELU:            return each([&](float g, float u) { return gelu(g) * u; });
        case RELU:            return each([&](float g, float u) { return std::max(g, 0.0f) * u; });
        case SQUARED_RELU:    return each([&](float g, float u) { g = std::max(g, 0.0f); return g * g * u; });
    }
}

} // namespace lh
