// Multiplies a tile with a few inputs, on processors with a dot product of four bytes.
#pragma once

#include "cpu/kernels/tile.hpp"

namespace lh {
namespace {

template <typename F> constexpr int TILE_MAX_QUANT = TAKES_FULL_UNSIGNED_BYTES ? 255 : SIGNED;

// Formats that agree in the first five share the code. The others are not local constants, which MSVC may
// take for variables inside a lambda.
template <int N, typename Input, int MAX_QUANT, int N_SIDES, bool HAS_BIASES, bool SUPER_BLOCK = Input::WIDTH == TILE_WIDTH, int STEPS = 8 / N_SIDES>
void multiply(const Tile & tile, int n_groups, const void * const * packed, int64_t first_input, Floats (*sums)[TILE_VECTORS]) {
    const Input * inputs[N];
    unrolled<N>([&](const int i) INLINED { inputs[i] = static_cast<const Input *>(packed[i]) + first_input; });
    Floats values[N][TILE_VECTORS] = {};
    for (int group = 0; group < n_groups; ++group) {
        Vec dots[N][TILE_VECTORS] = {};
        unrolled<STEPS>([&](const int step) INLINED {
            each<N>([&](const int i, const int part) INLINED {
                const int8_t * q = (SUPER_BLOCK ? inputs[i]->q + 4 * STEPS * group : inputs[i][group].q) + 4 * step;
                dots[i][part] = add_dots<MAX_QUANT>(dots[i][part], tile.codes[STEPS * group + step][part], lanes(read<uint32_t>(q)));
                in_order(dots[i][part]);
            });
        });
        each<N>([&](const int i, const int part) INLINED {
            Floats & value = values[i][part];
            if constexpr (SUPER_BLOCK) {
                value = HAS_BIASES ? fmadd(value, tile.biases[group][part], floats(total_of<N_SIDES>(inputs[i], group))) : value;
                value = fmadd(value, tile.scales[group][part], to_floats(dots[i][part]));
            } else {
                value = add_group<HAS_BIASES>(value, tile, group, part, inputs[i], dots[i][part]);
            }
        });
    }
    each<N>([&](const int i, const int part) INLINED { sums[i][part] = fmadd(sums[i][part], values[i][part], floats(SUPER_BLOCK ? inputs[i]->scale : 1)); });
}

} // namespace
} // namespace lh
