// Compares every kernel that this processor runs with ggml's dequantised weights, and prints a line for each.
#include "cpu/kernels/instruction_sets.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

namespace {

enum Case { RANDOM, SATURATED, EXTREME_SCALES, N_CASES };

std::mt19937 generator;

// Any bytes are a block, once its scale is finite. Blocks are drawn until their size suits the case.
void fill_block(ggml_type type, Case kind, char * block, float * values) {
    const size_t size = ggml_type_size(type);
    const int64_t width = ggml_blck_size(type);
    const auto [least, most] = kind != EXTREME_SCALES ? std::pair(0.5f, 500.0f) : generator() % 2 ? std::pair(0.0f, 1e-2f) : std::pair(1e4f, 1e12f);
    for (;;) {
        std::generate_n(block, size, [] { return char(generator()); });
        if (kind == SATURATED) { // one byte throughout, but for the ends, where the scales are
            const int fills[] = { 0, 0xff, 0x7f, 0x80 };
            std::memset(block + 4, fills[generator() % 4], size - 8);
        }
        ggml_get_type_traits(type)->to_float(block, values, width);
        const auto within = [&](float limit) { return std::all_of(values, values + width, [&](float x) { return std::abs(x) <= limit; }); };
        if (within(most) && !within(least)) {
            return;
        }
    }
}

// Whole numbers times a power of two, with 127 in every 32, so that no packing rounds them.
std::vector<float> random_input(int64_t width, Case kind) {
    const float scale = std::ldexp(1.0f, kind == EXTREME_SCALES ? int(generator() % 28) - 14 : -4);
    const int sign = generator() % 2 ? 1 : -1;
    std::vector<float> input(width);
    for (int64_t i = 0; i < width; ++i) {
        input[i] = scale * float(kind == SATURATED || i % 32 == 5 ? 127 * sign : int(generator() % 255) - 127);
    }
    if (generator() % 8 == 0) {
        std::fill_n(input.begin(), std::min<int64_t>(width, 256), 0.0f);
    }
    return input;
}

// The largest, as a share of the products' size. Buffers are of the exact size, for the sanitizers.
double error_of(ggml_type type, const lh::RowKernel & kernel, Case kind, int64_t n_blocks, int64_t n_rows, int n_inputs, bool interleaved = false) {
    const int64_t block_width = ggml_blck_size(type), width = n_blocks * block_width;
    std::vector<char> data(n_rows * ggml_row_size(type, width));
    std::vector<float> weights(n_rows * width), out(n_inputs * n_rows, NAN);
    for (int64_t block = 0; block < n_rows * n_blocks; ++block) {
        fill_block(type, kind, &data[block * ggml_type_size(type)], &weights[block * block_width]);
    }
    std::vector<std::vector<float>> inputs;
    std::vector<std::vector<lh::CacheLine>> packed(n_inputs, std::vector<lh::CacheLine>(lh::packed_size(width) / sizeof(lh::CacheLine)));
    std::vector<const void *> pointers;
    for (auto & each : packed) {
        kernel.pack(inputs.emplace_back(random_input(width, kind)).data(), each.data(), width);
        pointers.push_back(each.data());
    }
    lh::Rows rows = { type, data.data(), ggml_row_size(type, width), n_rows, width };
    std::vector<char> copy(interleaved ? data.size() : 0);
    if (interleaved) {
        kernel.interleave(rows, copy.data());
        rows.data = copy.data();
    }
    (interleaved ? kernel.dot_interleaved : kernel.dot)(rows, pointers.data(), n_inputs, out.data());

    double worst = 0;
    for (int i = 0; i < n_inputs; ++i) {
        for (int64_t row = 0; row < n_rows; ++row) {
            double expected = 0, size = 1e-30;
            for (int64_t at = 0; at < width; ++at) {
                expected += double(weights[row * width + at]) * inputs[i][at];
                size += std::abs(double(weights[row * width + at]) * inputs[i][at]);
            }
            const double error = std::abs(out[i * n_rows + row] - expected) / size;
            worst = std::isnan(error) ? INFINITY : std::max(worst, error);
        }
    }
    return worst;
}

} // namespace

int main() {
    constexpr double TOLERANCE = 2e-5;
    constexpr int SIZES[][3] = { { 1, 1, 1 }, { 3, 5, 2 }, { 2, 3, 3 }, { 9, 2, 4 }, { 2, 3, 6 }, { 1, 16, 8 }, { 11, 19, 9 }, { 1, 7, 5 }, { 3, 17, 10 }, { 1, 8, 15 }, { 2, 33, lh::MAX_KERNEL_INPUTS } };
    bool all_right = true;
    for (const lh::InstructionSet & set : lh::instruction_sets()) {
        for (int number = 0; number < GGML_TYPE_COUNT; ++number) {
            const ggml_type type = ggml_type(number);
            if (!set.own(type).dot) {
                continue;
            }
            generator.seed(number);
            double worst = 0;
            for (int kind = 0; kind < N_CASES; ++kind) {
                for (const auto & [n_blocks, n_rows, n_inputs] : SIZES) {
                    worst = std::max(worst, error_of(type, set.own(type), Case(kind), n_blocks, n_rows, n_inputs));
                    if (set.own(type).interleave) {
                        worst = std::max(worst, error_of(type, set.own(type), Case(kind), n_blocks, GGML_PAD(n_rows, lh::INTERLEAVED_ROWS), n_inputs, true));
                    }
                }
            }
            std::printf("%s %s %s %.1e\n", set.name, ggml_type_name(type), worst < TOLERANCE ? "ok" : "WRONG", worst);
            all_right = all_right && worst < TOLERANCE;
        }
    }
    return !all_right;
}
