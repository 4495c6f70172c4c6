// Gated DeltaNet. llama.cpp gathers the state from the recurrent cache, copies it into the op's result, and copies
// that back. This op reads and writes the cache itself.
#include "cpu/ops/op.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/stage.hpp"
#include "ggml-impl.h"

#include <algorithm>
#include <cmath>

namespace lh {

namespace {

constexpr int BLOCK_FLOATS = 4096; // of a state, which stay in the L1 cache for all the tokens
constexpr int TOKENS_AHEAD = 2;

// Where each sequence's state is, and where it goes. Snapshot 0 is after the last token, and snapshot n is n tokens earlier.
struct States {
    std::vector<const float *> old;
    float * first_new;
    size_t sequence_stride, snapshot_stride; // in floats
    int64_t n_snapshots;
    size_t size;

    float * snapshot(size_t sequence, int64_t number) const { return first_new + sequence * sequence_stride + number * snapshot_stride; }

    // A state may be updated in place, but not overwritten by another sequence's.
    bool can_be_updated() const {
        for (size_t reader = 0; reader < old.size(); ++reader) {
            for (size_t writer = 0; writer < old.size(); ++writer) {
                for (int64_t number = 0; number < n_snapshots; ++number) {
                    const float * written = snapshot(writer, number);
                    if (written < old[reader] + size && old[reader] < written + size && (reader != writer || written != old[reader])) {
                        return false;
                    }
                }
            }
        }
        return true;
    }
};

class DeltaNet : public Op {
public:
    DeltaNet(const ggml_tensor * out, const FloatKernels & kernels, States states) : out_(out), kernels_(kernels), states_(std::move(states)) {}

    void run(int, char *) override {
        const ggml_tensor * v = out_->src[2];
        stage_.run(int(v->ne[1] * v->ne[3]), [&](int task) {
            const int size = int(v->ne[0]), block_rows = std::max(1, BLOCK_FLOATS / size / FLOAT_KERNEL_STEP) * FLOAT_KERNEL_STEP;
            for (int row = 0; row < size; row += block_rows) {
                update(task / v->ne[1], task % v->ne[1], row, std::min(block_rows, size - row));
            }
        });
    }

private:
    void update(int64_t sequence, int64_t head, int row, int n_rows) const {
        const ggml_tensor * q = out_->src[0], * k = out_->src[1], * v = out_->src[2], * gate = out_->src[3], * beta = out_->src[4];
        const int64_t size = v->ne[0], n_heads = v->ne[1], n_tokens = v->ne[2], offset = (head * size + row) * size;
        const int64_t q_head = head % q->ne[1], k_head = head % k->ne[1];
        const float * state = states_.old[sequence] + offset;
        for (int64_t token = 0; token < n_tokens; ++token) {
            if (const int64_t ahead = token + TOKENS_AHEAD; ahead < n_tokens) {
                prefetch_bytes(element<char>(q, 0, q_head, ahead, sequence), size * sizeof(float));
                prefetch_bytes(element<char>(k, 0, k_head, ahead, sequence), size * sizeof(float));
                prefetch_bytes(element<char>(v, row, head, ahead, sequence), n_rows * sizeof(float));
            }
            float * new_state = states_.snapshot(sequence, std::min(n_tokens - 1 - token, states_.n_snapshots - 1)) + offset;
            kernels_.delta_rule({ element<float>(q, 0, q_head, token, sequence), element<float>(k, 0, k_head, token, sequence), element<float>(v, row, head, token, sequence),
                                  std::exp(*element<float>(gate, 0, head, token, sequence)), *element<float>(beta, 0, head, token, sequence), state, new_state,
                                  static_cast<float *>(out_->data) + ((sequence * n_tokens + token) * n_heads + head) * size + row },
                                int(size), n_rows);
            state = new_state;
        }
    }

    const ggml_tensor * out_;
    const FloatKernels & kernels_;
    const States states_;
    Stage stage_;
};

// As the node itself says: from its operand to the end of its result.
States states_of(const ggml_tensor * out) {
    const ggml_tensor * v = out->src[2], * state = out->src[5];
    const size_t size = v->ne[0] * v->ne[0] * v->ne[1];
    States states = { {}, static_cast<float *>(out->data) + ggml_nelements(v), size, size * v->ne[3], std::min<int64_t>(ggml_get_op_params_i32(out, 0), v->ne[2]), size };
    for (int64_t sequence = 0; sequence < v->ne[3]; ++sequence) {
        states.old.push_back(element<float>(state, 0, 0, 0, sequence));
    }
    return states;
}

// Drops the copy of the new states that follows the node, if nothing else reads them.
void write_to_the_cache(Rewrite & rewrite, int index, States & states) {
    const ggml_tensor * out = rewrite.node(index);
    const auto readers = rewrite.readers(index);
    const int next = rewrite.next(index);
    if (!readers || next < 0 || rewrite.node(next)->op != GGML_OP_CPY) {
        return;
    }
    const auto reads_states = [&](int reader) {
        return std::any_of(std::begin(rewrite.node(reader)->src), std::end(rewrite.node(reader)->src), [&](const ggml_tensor * source) {
            return source && base_of(source) == out && static_cast<const char *>(source->data) + ggml_nbytes(source) > reinterpret_cast<const char *>(states.first_new);
        });
    };
    const ggml_tensor * to = rewrite.node(next), * from = to->src[0];
    const bool copies_all = from->data == states.first_new && ggml_is_contiguous(from) && to->type == GGML_TYPE_F32 && to->nb[0] == sizeof(float) &&
                            size_t(to->ne[0]) == states.size && size_t(to->ne[1]) == states.old.size() && to->ne[2] == states.n_snapshots && to->ne[3] == 1;
    const States direct = { states.old, static_cast<float *>(to->data), to->nb[1] / sizeof(float), to->nb[2] / sizeof(float), states.n_snapshots, states.size };
    // Any other memory may still hold one of the node's operands.
    const bool is_cache = base_of(to)->op == GGML_OP_NONE;
    if (copies_all && is_cache && std::count_if(readers->begin(), readers->end(), reads_states) == 1 && direct.can_be_updated()) {
        states = direct;
        rewrite.drop(next);
    }
}

// Drops the gathering of the old states, if nothing else reads them and the cache does not change meanwhile.
void read_from_the_cache(Rewrite & rewrite, int index, States & states) {
    const ggml_tensor * state = rewrite.node(index)->src[5], * gathered = base_of(state);
    if (gathered->op != GGML_OP_GET_ROWS) {
        return;
    }
    const ggml_tensor * cache = gathered->src[0], * ids = gathered->src[1];
    // Only the graph's inputs have their values yet.
    if (base_of(ids)->op != GGML_OP_NONE || base_of(cache)->op != GGML_OP_NONE || cache->type != GGML_TYPE_F32 || !ggml_is_contiguous(cache) || !ggml_is_vector(ids) ||
        size_t(cache->ne[0]) != states.size || size_t(ids->ne[0]) != states.old.size() || state->data != gathered->data) {
        return;
    }
    int at = index - 1;
    for (; at >= 0 && rewrite.node(at) != gathered; --at) {
        if (rewrite.computes(at) && base_of(rewrite.node(at)) == base_of(cache)) {
            return;
        }
    }
    if (at < 0 || rewrite.readers(at) != std::vector<int>{ index }) {
        return;
    }
    States direct = states;
    for (size_t sequence = 0; sequence < states.old.size(); ++sequence) {
        direct.old[sequence] = element<float>(cache, 0, *element<int32_t>(ids, sequence));
    }
    if (direct.can_be_updated()) {
        states = direct;
        rewrite.drop(at);
    }
}

} // namespace

void rewrite_delta_net(Rewrite & rewrite, int index) {
    const ggml_tensor * out = rewrite.node(index), * v = out->src[2];
    const bool gates_each_channel = out->src[3]->ne[0] != 1;
    if (gates_each_channel || v->ne[0] % FLOAT_KERNEL_STEP != 0 || out->src[0]->ne[3] != v->ne[3] || out->src[1]->ne[3] != v->ne[3]) {
        return;
    }
    States states = states_of(out);
    write_to_the_cache(rewrite, index, states);
    read_from_the_cache(rewrite, index, states);
    rewrite.replace(index, std::make_unique<DeltaNet>(out, *rewrite.set.floats, std::move(states)));
}

} // namespace lh
