// A recurrent layer's short convolution, with its SiLU. llama.cpp joins the state and the new tokens channel by channel,
// which transposes the whole batch. Here the joined tensor holds them token by token, and all its readers know it.
#include "cpu/ops/op.hpp"
#include "cpu/stage.hpp"

#include <algorithm>

namespace lh {

namespace {

constexpr int64_t HISTORY = CONVOLUTION_TAPS - 1, TASK_TOKENS = 64;

float * column_of(const ggml_tensor * joined, int64_t sequence, int64_t column) {
    return static_cast<float *>(joined->data) + (sequence * joined->ne[0] + column) * joined->ne[1];
}

// Runs `body(sequence, first channel, n_channels, first token, n_tokens)` over the batch.
template <typename Body> class InPieces : public Op {
public:
    InPieces(const ggml_tensor * joined, int64_t n_tokens, Body body) : n_channels_(joined->ne[1]), n_sequences_(joined->ne[2]), n_tokens_(n_tokens), body_(body) {}

    void run(int, char *) override {
        const int64_t n_across = divided_up(n_channels_, MAX_CONVOLUTION_CHANNELS), n_down = divided_up(n_tokens_, TASK_TOKENS);
        stage_.run(int(n_sequences_ * n_down * n_across), [&](int task) {
            const int64_t channel = task % n_across * MAX_CONVOLUTION_CHANNELS, token = task / n_across % n_down * TASK_TOKENS;
            body_(task / n_across / n_down, channel, std::min<int64_t>(MAX_CONVOLUTION_CHANNELS, n_channels_ - channel), token, std::min(TASK_TOKENS, n_tokens_ - token));
        });
    }

private:
    const int64_t n_channels_, n_sequences_, n_tokens_;
    const Body body_;
    Stage stage_;
};

template <typename Body> std::unique_ptr<Op> in_pieces(const ggml_tensor * joined, int64_t n_tokens, Body body) {
    return std::make_unique<InPieces<Body>>(joined, n_tokens, body);
}

std::unique_ptr<Op> join(const ggml_tensor * joined) {
    return in_pieces(joined, joined->ne[0] - HISTORY, [joined](int64_t sequence, int64_t channel, int64_t n_channels, int64_t token, int64_t n_tokens) {
        const float * state = element<float>(joined->src[0], 0, channel, sequence);
        for (int64_t column = 0; token == 0 && column < HISTORY; ++column) {
            float * to = column_of(joined, sequence, column) + channel;
            for (int64_t i = 0; i < n_channels; ++i) {
                to[i] = state[i * HISTORY + column];
            }
        }
        for (int64_t at = token; at < token + n_tokens; ++at) {
            std::copy_n(element<float>(joined->src[1], at, channel, sequence), n_channels, column_of(joined, sequence, HISTORY + at) + channel);
        }
    });
}

// The next state is the last columns. For drafts, a `set_rows` stores those of each of the last tokens.
bool stores_state(const ggml_tensor * node, const ggml_tensor * joined) {
    const ggml_tensor * window = node->src[0];
    if (window->view_src != joined || window->ne[0] != HISTORY || window->nb[0] != sizeof(float) || window->view_offs >= joined->nb[1] ||
        node->type != GGML_TYPE_F32 || node->nb[0] != sizeof(float) || base_of(node) == joined) {
        return false;
    }
    const auto spans_the_rest = [&](int from) {
        return window->ne[from] == joined->ne[1] && window->nb[from] == joined->nb[1] && window->ne[from + 1] == joined->ne[2] && window->nb[from + 1] == joined->nb[2];
    };
    if (node->op == GGML_OP_CPY) {
        return spans_the_rest(1) && node->ne[0] == HISTORY * joined->ne[1] && node->ne[1] == joined->ne[2];
    }
    return node->op == GGML_OP_SET_ROWS && spans_the_rest(2) && window->nb[1] == sizeof(float) && node->nb[2] == HISTORY * sizeof(float) &&
           node->src[1]->type == GGML_TYPE_I32 && ggml_is_vector(node->src[1]);
}

std::unique_ptr<Op> store_state(const ggml_tensor * node, const ggml_tensor * joined) {
    const bool is_copy = node->op == GGML_OP_CPY;
    return in_pieces(joined, is_copy ? 1 : node->src[0]->ne[1], [=](int64_t sequence, int64_t channel, int64_t n_channels, int64_t first_window, int64_t n_windows) {
        for (int64_t window = first_window; window < first_window + n_windows; ++window) {
            float * state = is_copy ? element<float>(node, channel * HISTORY, sequence) : element<float>(node, 0, *element<int32_t>(node->src[1], window), channel, sequence);
            for (int64_t column = 0; column < HISTORY; ++column) {
                const float * from = column_of(joined, sequence, node->src[0]->view_offs / sizeof(float) + window + column) + channel;
                for (int64_t i = 0; i < n_channels; ++i) {
                    state[i * HISTORY + column] = from[i];
                }
            }
        }
    });
}

bool convolves(const ggml_tensor * node, const ggml_tensor * joined) {
    return node->op == GGML_OP_SSM_CONV && node->src[0] == joined && ggml_is_contiguous(node) && node->src[1]->type == GGML_TYPE_F32 &&
           node->src[1]->ne[0] == CONVOLUTION_TAPS && ggml_is_contiguous(node->src[1]);
}

std::unique_ptr<Op> convolve(Rewrite & rewrite, int index) {
    const ggml_tensor * out = rewrite.node(index), * joined = out->src[0];
    const int next = rewrite.next(index);
    const ggml_tensor * after = next < 0 ? nullptr : rewrite.node(next);
    const bool then_silu = after && after->op == GGML_OP_UNARY && ggml_get_unary_op(after) == GGML_UNARY_OP_SILU && after->src[0] == out &&
                           after->data == out->data; // in place, so nothing else reads the convolution
    if (then_silu) {
        rewrite.drop(next);
    }
    return in_pieces(joined, out->ne[1], [=, kernel = rewrite.set.floats->convolve](int64_t sequence, int64_t channel, int64_t n_channels, int64_t token, int64_t n_tokens) {
        kernel(column_of(joined, sequence, token) + channel, element<float>(out->src[1], 0, channel), element<float>(out, channel, token, sequence), joined->ne[1], int(n_channels), n_tokens, then_silu);
    });
}

} // namespace

void rewrite_convolution(Rewrite & rewrite, int index) {
    const ggml_tensor * joined = rewrite.node(index), * state = joined->src[0], * tokens = joined->src[1];
    if (joined->type != GGML_TYPE_F32 || joined->ne[0] != HISTORY + tokens->ne[0] || state->ne[0] != HISTORY || joined->ne[1] % FLOAT_KERNEL_STEP != 0 || joined->ne[3] != 1 ||
        state->nb[0] != sizeof(float) || state->nb[1] != HISTORY * sizeof(float) || tokens->nb[1] != sizeof(float)) {
        return;
    }
    const auto readers = rewrite.readers(index);
    const auto is_known = [&](int reader) { return convolves(rewrite.node(reader), joined) || stores_state(rewrite.node(reader), joined); };
    if (!readers || readers->empty() || !std::all_of(readers->begin(), readers->end(), is_known)) {
        return;
    }
    rewrite.replace(index, join(joined));
    for (const int reader : *readers) {
        rewrite.replace(reader, convolves(rewrite.node(reader), joined) ? convolve(rewrite, reader) : store_state(rewrite.node(reader), joined));
    }
}

} // namespace lh
