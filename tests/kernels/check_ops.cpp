// Compares each of our ops, on seeded random shapes, with its definition in double precision. Prints a line for each.
#include "cpu/interleaved_weights.hpp"
#include "cpu/kernels/instruction_sets.hpp"
#include "graph_runner.hpp"

#include <cstdio>
#include <numeric>

namespace {

constexpr ggml_type F32 = GGML_TYPE_F32, F16 = GGML_TYPE_F16, I32 = GGML_TYPE_I32;
constexpr size_t FLOAT = sizeof(float);

void check_mul_mat(Graph & g) {
    const ggml_type type = ggml_type(one_of({ GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q6_K }));
    const int width = int(ggml_blck_size(type)) * between(1, type == GGML_TYPE_Q6_K ? 2 : 10), n_tokens = one_of({ 1, 2, 3, 9, 65, 257 });
    const bool interleaved = g.set.own(type).interleave && between(0, 1);
    const int n_rows = GGML_PAD(between(1, n_tokens > 9 ? 40 : 150), interleaved ? lh::INTERLEAVED_ROWS : 1), n_batches = between(1, 2);
    ggml_tensor * weights = g.input(type, width, n_rows), * stored = g.input(F32, width, n_batches, n_tokens);
    for (int64_t i = 0; i < ggml_nelements(stored); ++i) { // which no packing rounds
        static_cast<float *>(stored->data)[i] = float(i % 32 == 7 ? 127 : between(-127, 127));
    }
    std::vector<char> copy(ggml_nbytes(weights));
    if (interleaved) {
        g.set.own(type).interleave({ type, lh::element<char>(weights, 0), weights->nb[1], n_rows, width }, copy.data());
        lh::set_interleaved_copy(weights, copy.data());
    }
    ggml_tensor * out = g.add(ggml_mul_mat(g.ctx, weights, ggml_permute(g.ctx, stored, 0, 2, 1, 3)));
    g.expect(g.run(), 0);
    std::vector<float> row(width);
    for (int r = 0; r < n_rows; ++r) {
        ggml_get_type_traits(type)->to_float(lh::element<char>(weights, 0, r), row.data(), width);
        for (int i = 0; i < n_tokens * n_batches; ++i) {
            const double expected = std::inner_product(row.begin(), row.end(), lh::element<float>(stored, 0, i / n_tokens, i % n_tokens), 0.0);
            g.expect(value_at(out, r, i % n_tokens, i / n_tokens), expected, 32 * width);
        }
    }
}

enum MaskKind { NO_MASK, CAUSAL, WINDOW, SEQUENCES, BIASED, N_MASK_KINDS };

// Under every mask, cell 1 is unused and holds NaN. With SEQUENCES the second token sees nothing.
ggml_tensor * random_mask(Graph & g, MaskKind kind, int n_cells, int n_tokens, int n_streams) {
    ggml_tensor * mask = g.input(F16, n_cells, n_tokens, 1, n_streams);
    for (int row = 0; row < n_tokens * n_streams; ++row) {
        const int token = row % n_tokens, own_cell = n_cells - n_tokens + token - row / n_tokens;
        for (int cell = 0; cell < n_cells; ++cell) {
            const bool sees = cell != 1 && (kind == SEQUENCES ? cell % n_tokens == token && token != 1 : cell <= own_cell && (kind != WINDOW || cell > own_cell - 70));
            static_cast<ggml_fp16_t *>(mask->data)[row * n_cells + cell] = ggml_fp32_to_fp16(!sees ? -INFINITY : kind == BIASED ? uniform(-3, 3) : 0);
        }
    }
    return mask;
}

void check_attention(Graph & g) {
    const int key_size = one_of({ 16, 32, 48, 80 }), value_size = one_of({ 16, 32, 48, 64, 112 }), n_kv_heads = between(1, 3), group = one_of({ 1, 2, 3, 4, 7, 8 });
    const int n_tokens = one_of({ 1, 1, 3, 11, 35 }), n_streams = between(1, 2), n_cells = n_tokens > 3 ? between(40, 300) : one_of({ 5, 33, 256, 600 });
    const MaskKind kind = MaskKind(between(0, N_MASK_KINDS - 1));
    const float scale = float(one_of({ 1, 1, 8 })) / 4;
    ggml_tensor * q = g.input(F32, key_size, n_kv_heads * group, n_tokens, n_streams), * sinks = between(0, 1) ? g.input(F32, n_kv_heads * group, 1, 1, 1, -2, 6) : nullptr;
    const bool lists_cells = kind != NO_MASK && between(0, 1); // as a cache that sequences share does
    const int n_caches = lists_cells ? 1 : n_streams;
    ggml_tensor * k = g.input(F16, key_size, n_kv_heads, n_cells, n_caches), * v = g.input(F16, value_size, n_kv_heads, n_cells, n_caches);
    ggml_tensor * mask = kind == NO_MASK ? nullptr : random_mask(g, kind, n_cells, n_tokens, n_streams), * cells = g.input(I32, n_cells, n_streams);
    for (int i = 0; i < n_cells * n_streams; ++i) {
        static_cast<int32_t *>(cells->data)[i] = !lists_cells ? i : i % n_cells == 1 ? -1 : between(2, n_cells - 1);
    }
    for (const ggml_tensor * cache : { k, v }) {
        std::memset(lh::element<char>(cache, 0, 0, 1), 0xff, mask ? cache->nb[2] : 0);
    }
    const auto by_head = [&](ggml_tensor * t) { return ggml_permute(g.ctx, t, 0, 2, 1, 3); };
    ggml_tensor * out = lists_cells ? ggml_flash_attn_ext_rows(g.ctx, by_head(q), by_head(k), by_head(v), mask, cells, scale, 0, 0) :
                                      ggml_flash_attn_ext(g.ctx, by_head(q), by_head(k), by_head(v), mask, scale, 0, 0);
    ggml_flash_attn_ext_add_sinks(out, sinks);
    g.add(out);
    g.expect(g.run(), 0);

    const auto widened = [](const ggml_tensor * t) {
        std::vector<float> values(ggml_nelements(t));
        ggml_fp16_to_fp32_row(static_cast<const ggml_fp16_t *>(t->data), values.data(), ggml_nelements(t));
        return values;
    };
    const std::vector<float> keys = widened(k), values = widened(v);
    for (int query = 0; query < ggml_nrows(q); ++query) {
        const int head = int(query % q->ne[1]), token = int(query / q->ne[1] % n_tokens), stream = int(query / q->ne[1] / n_tokens);
        std::vector<double> sums(value_size);
        double total = sinks ? std::exp(double(value_at(sinks, head))) : 0;
        for (int cell = 0; cell < n_cells; ++cell) {
            if (const float bias = mask ? value_at(mask, cell, token, 0, stream) : 0; bias != -INFINITY) {
                const int row = *lh::element<int32_t>(cells, cell, stream) * n_kv_heads + head / group;
                const float * own = lh::element<float>(q, 0, head, token, stream);
                const double weight = std::exp(scale * std::inner_product(own, own + key_size, &keys[row * key_size], 0.0) + bias);
                total += weight;
                std::transform(sums.begin(), sums.end(), &values[row * value_size], sums.begin(), [&](double sum, float value) { return sum + weight * value; });
            }
        }
        for (int i = 0; i < value_size; ++i) {
            g.expect(value_at(out, i, head, token, stream), total > 0 ? sums[i] / total : 0);
        }
    }
}

// The graph is llama.cpp's: the cache has a row for each cell of each snapshot, and the batch's cells start at the second.
void check_delta_net(Graph & g) {
    enum Case { IN_PLACE, ROLLED_BACK, SWAPPED, OLD_STATE_IS_READ, NEW_STATE_IS_READ, N_CASES };
    const Case kind = Case(between(0, N_CASES - 1));
    const int size = one_of({ 16, 32, 80 }), n_key_heads = between(1, 2), n_heads = n_key_heads * between(1, 2), n_tokens = one_of({ 1, 2, 5, 12 });
    const int n_sequences = between(kind == SWAPPED ? 2 : 1, 3), n_kept = one_of({ kind == ROLLED_BACK ? 2 : 1, 4 }), n_cells = n_sequences + 1;
    const int state_size = size * size * n_heads, n_written = std::min(n_kept, n_tokens);
    const auto keys = [&] { return g.input(F32, size, n_key_heads, n_tokens, n_sequences, -0.2f, 0.2f); };
    const auto per_head = [&](int width, float least, float most) { return g.input(F32, width, n_heads, n_tokens, n_sequences, least, most); };
    ggml_tensor * q = keys(), * k = keys(), * v = per_head(size, -1, 1), * gate = per_head(1, -1, 0), * beta = per_head(1, 0, 1);
    ggml_tensor * cache = g.input(F32, state_size, n_cells * n_kept), * ids = g.input(I32, n_sequences);
    for (int i = 0; i < n_sequences; ++i) {
        *lh::element<int32_t>(ids, i) = 1 + (kind == SWAPPED ? (i + 1) % n_sequences : i) + (kind == ROLLED_BACK ? n_cells : 0);
    }
    ggml_tensor * gathered = ggml_get_rows(g.ctx, cache, ids);
    ggml_tensor * out = ggml_gated_delta_net(g.ctx, q, k, v, gate, beta, ggml_reshape_4d(g.ctx, gathered, size, size, n_heads, n_sequences), n_kept);
    ggml_tensor * states = ggml_view_3d(g.ctx, out, state_size, n_sequences, n_written, state_size * FLOAT, state_size * n_sequences * FLOAT, ggml_nbytes(v));
    g.add(ggml_cpy(g.ctx, states, ggml_view_3d(g.ctx, cache, state_size, n_sequences, n_written, cache->nb[1], n_cells * cache->nb[1], cache->nb[1])));
    ggml_tensor * other_reader = kind >= OLD_STATE_IS_READ ? g.add(ggml_cont(g.ctx, kind == OLD_STATE_IS_READ ? gathered : states)) : nullptr;
    const std::vector<float> before = values_of(cache);
    std::vector<float> after = before;
    g.expect(g.run(), other_reader ? 2 : kind == SWAPPED);

    for (int sequence = 0; sequence < n_sequences; ++sequence) {
        const float * old = &before[*lh::element<int32_t>(ids, sequence) * state_size];
        for (int row = 0; row < n_heads * size; ++row) {
            const int head = row / size;
            std::vector<double> state(old + row * size, old + (row + 1) * size);
            for (int token = 0; token < n_tokens; ++token) {
                const float * key = lh::element<float>(k, 0, head % n_key_heads, token, sequence);
                const double decay = std::exp(value_at(gate, 0, head, token, sequence));
                const double delta = value_at(beta, 0, head, token, sequence) * (value_at(v, row % size, head, token, sequence) - decay * std::inner_product(state.begin(), state.end(), key, 0.0));
                std::transform(state.begin(), state.end(), key, state.begin(), [&](double x, float y) { return decay * x + delta * y; });
                const double output = std::inner_product(state.begin(), state.end(), lh::element<float>(q, 0, head % n_key_heads, token, sequence), 0.0) / std::sqrt(size);
                g.expect(flat(out, (sequence * n_tokens + token) * n_heads * size + row), output);
                if (const int snapshot = n_tokens - 1 - token; snapshot < n_written) {
                    std::transform(state.begin(), state.end(), &after[(snapshot * n_cells + 1 + sequence) * state_size + row * size], [](double x) { return float(x); });
                }
            }
        }
        for (int i = 0; other_reader && i < state_size; ++i) {
            g.expect(value_at(other_reader, i, sequence), kind == OLD_STATE_IS_READ ? old[i] : after[(1 + sequence) * state_size + i]);
        }
    }
    for (size_t i = 0; i < after.size(); ++i) {
        g.expect(static_cast<float *>(cache->data)[i], after[i]);
    }
}

// Again llama.cpp's graph, with both of its ways to store the state.
void check_convolution(Graph & g) {
    const int n_channels = one_of({ 16, 48, 1040 }), n_tokens = one_of({ 1, 2, 7, 70 }), n_sequences = between(1, 2), n_kept = one_of({ 1, 4 }), n_written = std::min(n_kept, n_tokens);
    const bool silu_in_place = between(0, 1);
    const float most = float(one_of({ 1, 100 }));
    ggml_tensor * state = g.input(F32, 3, n_channels, n_sequences), * tokens = g.input(F32, n_channels, n_tokens, n_sequences);
    ggml_tensor * weights = g.input(F32, 4, n_channels, 1, 1, -most, most), * cache = g.input(F32, 3 * n_channels, n_sequences, n_kept), * slots = g.input(I32, n_written);
    ggml_tensor * joined = ggml_concat(g.ctx, state, ggml_transpose(g.ctx, tokens), 0);
    if (n_kept == 1) {
        g.add(ggml_cpy(g.ctx, ggml_view_3d(g.ctx, joined, 3, n_channels, n_sequences, joined->nb[1], joined->nb[2], n_tokens * FLOAT), cache));
    } else {
        std::generate_n(static_cast<int32_t *>(slots->data), n_written, [slot = n_written]() mutable { return --slot; });
        ggml_tensor * windows = ggml_view_4d(g.ctx, joined, 3, n_written, n_channels, n_sequences, FLOAT, joined->nb[1], joined->nb[2], (n_tokens - n_written + 1) * FLOAT);
        g.add(ggml_set_rows(g.ctx, ggml_view_4d(g.ctx, cache, 3, n_kept, n_channels, n_sequences, cache->nb[2], 3 * FLOAT, cache->nb[1], 0), windows, slots));
    }
    ggml_tensor * out = g.add((silu_in_place ? ggml_silu_inplace : ggml_silu)(g.ctx, ggml_ssm_conv(g.ctx, joined, weights)));
    g.expect(g.run(), !silu_in_place);

    for (int row = 0; row < n_channels * n_sequences; ++row) {
        const int channel = row % n_channels, sequence = row / n_channels;
        const auto column = [&](int at) { return at < 3 ? value_at(state, at, channel, sequence) : value_at(tokens, channel, at - 3, sequence); };
        for (int token = 0; token < n_tokens; ++token) {
            double sum = 0;
            for (int tap = 0; tap < 4; ++tap) {
                sum += double(column(token + tap)) * value_at(weights, tap, channel);
            }
            g.expect(value_at(out, channel, token, sequence), sum / (1 + std::exp(-sum)), most);
        }
        for (int i = 0; i < 3 * n_written; ++i) {
            g.expect(value_at(cache, 3 * channel + i % 3, sequence, i / 3), column(n_tokens - i / 3 + i % 3));
        }
    }
}

// Each of these has something that our op does not compute, or a reader that would not understand its layout.
void check_what_is_left(Graph & g) {
    const auto attend = [&](ggml_type type, int size, float alibi, float soft_cap) {
        g.add(ggml_flash_attn_ext(g.ctx, g.input(F32, size), g.input(type, size, 8), g.input(type, size, 8), g.input(F16, 8), 1, alibi, soft_cap));
    };
    attend(F16, 32, 8, 0);
    attend(F16, 32, 0, 30);
    attend(F16, 40, 0, 0);
    attend(GGML_TYPE_Q8_0, 32, 0, 0);
    g.add(ggml_gated_delta_net(g.ctx, g.input(F32, 16), g.input(F32, 16), g.input(F32, 16), g.input(F32, 16), g.input(F32, 1), g.input(F32, 16, 16), 1));
    g.add(ggml_mul_mat(g.ctx, g.input(GGML_TYPE_Q8_0, 32, 4, 2), g.input(F32, 32, 1, 2)));
    const auto joined = [&] { return ggml_concat(g.ctx, g.input(F32, 3, 16), ggml_transpose(g.ctx, g.input(F32, 16, 2)), 0); };
    ggml_tensor * read_twice = joined(), * output = joined();
    ggml_set_output(output);
    g.add(ggml_ssm_conv(g.ctx, read_twice, g.input(F32, 4, 16)));
    g.add(ggml_cont(g.ctx, read_twice));
    g.add(ggml_ssm_conv(g.ctx, output, g.input(F32, 4, 16)));
    g.expect(g.run(), 6 + 3 + 2);
}

} // namespace

int main() {
    constexpr double TOLERANCE = 2e-5;
    const struct {
        const char * name;
        void (*check)(Graph &);
        int n_shapes;
    } checks[] = { { "mul_mat", check_mul_mat, 60 }, { "attention", check_attention, 100 }, { "delta_net", check_delta_net, 60 },
                   { "convolution", check_convolution, 30 }, { "left_to_ggml", check_what_is_left, 1 } };
    bool all_right = true;
    for (const lh::InstructionSet & set : lh::instruction_sets()) {
        for (const auto & [name, check, n_shapes] : checks) {
            double worst = 0;
            for (int seed = 0; seed < n_shapes; ++seed) {
                generator.seed(seed);
                Graph graph(set);
                check(graph);
                worst = std::max(worst, graph.worst);
                if (!(graph.worst < TOLERANCE)) {
                    std::fprintf(stderr, "%s with seed %d is off by %.1e\n", name, seed, graph.worst);
                }
            }
            std::printf("%s %s %s %.1e\n", set.name, name, worst < TOLERANCE ? "ok" : "WRONG", worst);
            all_right = all_right && worst < TOLERANCE;
        }
    }
    return !all_right;
}
