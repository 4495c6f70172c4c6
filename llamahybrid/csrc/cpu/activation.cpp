#include "activation.hpp"

#include <algorithm>
#include <cmath>

namespace lh {

namespace {

float sigmoid(float x) {
    return 1 / (1 + std::exp(-x));
}

float gelu(float x) {
    return 0.5f * x * (1 + std::tanh(0.7978845608f * x * (1 + 0.044715f * x * x)));
}

} // namespace

void Activation::apply(const float * gate, const float * up, float * out, int64_t n) const {
    const auto each = [&](auto f) {
        for (int64_t i = 0; i < n; ++i) {
            out[i] = gate ? f(gate[i], up[i]) : f(up[i], 1.0f);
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
