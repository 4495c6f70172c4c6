#include "prefill/misses.hpp"

#include <cstring>

namespace lh {

namespace {

constexpr size_t BYTES_WORTH_A_COPY = 128 * 1024; // to read a shorter gap is quicker than to start another copy

struct Job {
    MissOp & op;
    const ExpertWeights & experts;
    const int32_t * slot_of;
};

// Puts these tokens' rows one after another.
void download_rows(const ggml_tensor * from, const std::vector<int> & tokens, char * to) {
    const size_t stride = from->nb[1], size = ggml_row_size(from->type, from->ne[0]);
    for (size_t first = 0, end = 1; first < tokens.size(); first = end++) {
        while (end < tokens.size() && (tokens[end] - tokens[end - 1]) * stride <= BYTES_WORTH_A_COPY) {
            ++end;
        }
        char * run = to + first * size;
        ggml_backend_tensor_get(from, run, tokens[first] * stride, (tokens[end - 1] - tokens[first]) * stride + size);
        for (size_t i = first + 1; i < end; ++i) {
            std::memmove(to + i * size, run + (tokens[i] - tokens[first]) * stride, size);
        }
    }
}

} // namespace

int compute_misses(const Cut & cut, const Transit & transit, const CutData & data, char * inputs, MissOp & op, ggml_backend_t cpu) {
    const int n_used = int(cut.ids->ne[0]), n_tokens = int(cut.ids->ne[1]);
    const int32_t * slot_of = transit.slots_of(cut.layer);
    std::vector<int> tokens;
    for (int token = 0; token < n_tokens; ++token) {
        bool has_miss = false;
        for (int position = 0, at = token * n_used; position < n_used; ++position, ++at) {
            has_miss |= slot_of[data.ids[at]] == NO_SLOT;
            data.slots[at] = slot_of[data.ids[at]] == NO_SLOT ? transit.first_zero_slot() + position : slot_of[data.ids[at]];
        }
        if (has_miss) {
            tokens.push_back(token);
        }
        data.miss_rows[token] = has_miss ? int32_t(tokens.size()) : 0;
    }
    std::memset(data.misses, 0, cut.misses->nb[1]);
    if (tokens.empty()) {
        return 0;
    }

    download_rows(cut.input, tokens, inputs);
    std::vector<char> all_weights(ggml_nbytes(cut.weights));
    ggml_backend_tensor_get(cut.weights, all_weights.data(), 0, all_weights.size());
    std::vector<int32_t> ids;
    std::vector<float> weights(tokens.size() * n_used);
    for (const int token : tokens) {
        for (int position = 0; position < n_used; ++position) {
            std::memcpy(&weights[ids.size()], &all_weights[token * cut.weights->nb[2] + position * cut.weights->nb[1]], sizeof(float));
            ids.push_back(data.ids[token * n_used + position]);
        }
    }

    constexpr size_t N_TENSORS = MissOp::N_OPERANDS + 1;
    const ggml_context_ptr ctx(ggml_init({ N_TENSORS * ggml_tensor_overhead() + ggml_graph_overhead_custom(N_TENSORS, false), nullptr, /* no_alloc */ true }));
    const auto count = int64_t(tokens.size());
    const MissOp::Operands operands = { ggml_new_tensor_2d(ctx.get(), cut.input->type, cut.input->ne[0], count),
                                        ggml_new_tensor_2d(ctx.get(), GGML_TYPE_I32, n_used, count),
                                        ggml_new_tensor_3d(ctx.get(), GGML_TYPE_F32, 1, n_used, count) };
    operands[MissOp::INPUT]->data = inputs;
    operands[MissOp::IDS]->data = ids.data();
    operands[MissOp::WEIGHTS]->data = weights.data();
    Job job = { op, cut.experts, slot_of };
    const ggml_custom_op_t run = [](ggml_tensor * out, int, int n_threads, void * user_data) {
        const Job & of = *static_cast<Job *>(user_data);
        of.op.run(of.experts, of.slot_of, out, n_threads);
    };
    ggml_tensor * sums = ggml_set_name(op.build(ctx.get(), cut.experts, operands, run, &job), cut.misses->name);
    sums->data = data.misses + cut.misses->ne[0];
    ggml_cgraph * graph = ggml_new_graph_custom(ctx.get(), N_TENSORS, false);
    ggml_build_forward_expand(graph, sums);
    if (const ggml_status status = ggml_backend_graph_compute(cpu, graph); status != GGML_STATUS_SUCCESS) {
        throw Stopped{ status };
    }
    return int(count);
}

} // namespace lh
