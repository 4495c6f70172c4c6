// A quantised matrix times a batch of vectors, by the experts' kernels. It reads the weights' interleaved copy if they have one.
#include "cpu/interleaved_weights.hpp"
#include "cpu/ops/op.hpp"
#include "cpu/stage.hpp"
#include "ggml-backend.h"

#include <algorithm>

namespace lh {

namespace {

constexpr int64_t PASS_TOKENS = 256;        // packed at a time, which bounds the scratch memory
constexpr int64_t MAX_TOKENS_PACKED_BY_ALL = 2; // packing so few takes less time than the threads take to meet
constexpr int64_t ROW_STEP = 16, TASKS_PER_THREAD = 4;
static_assert(ROW_STEP % INTERLEAVED_ROWS == 0);
constexpr int64_t TASK_OUTPUTS = 64 * MAX_KERNEL_INPUTS;

class MulMat : public Op {
public:
    MulMat(const ggml_tensor * out, const char * data, const RowKernel & kernel, int n_threads)
        : out_(out), weights_(out->src[0]), inputs_(out->src[1]), data_(data), kernel_(kernel), n_tokens_(ggml_nrows(inputs_)),
          input_size_(packed_size(weights_->ne[0])), passes_(divided_up(n_tokens_, PASS_TOKENS)) {
        const int64_t most_rows = TASK_OUTPUTS / std::clamp<int64_t>(n_tokens_, 8, MAX_KERNEL_INPUTS);
        task_rows_ = std::max<int64_t>(std::min(weights_->ne[1] / (n_threads * TASKS_PER_THREAD), most_rows) / ROW_STEP, 1) * ROW_STEP;
        scratch_size = input_size_ * (n_tokens_ <= MAX_TOKENS_PACKED_BY_ALL ? n_tokens_ * n_threads : std::min(n_tokens_, PASS_TOKENS));
    }

    void run(int thread, char * packed) override {
        for (int64_t first = 0; first < n_tokens_; first += PASS_TOKENS) {
            Pass & pass = passes_[first / PASS_TOKENS];
            const int count = int(std::min(PASS_TOKENS, n_tokens_ - first));
            const auto pack = [&](int i) { kernel_.pack(row_of(inputs_, first + i), packed + i * input_size_, weights_->ne[0]); };
            if (n_tokens_ <= MAX_TOKENS_PACKED_BY_ALL) {
                packed += thread * n_tokens_ * input_size_;
                for (int i = 0; i < count; ++i) {
                    pack(i);
                }
            } else {
                pass.packing.run(count, pack);
            }
            pass.multiplying.run(int(divided_up(weights_->ne[1], task_rows_)), [&](int task) { multiply(task * task_rows_, packed, first, count); });
        }
    }

private:
    struct Pass {
        Stage packing, multiplying;
    };

    static float * row_of(const ggml_tensor * tensor, int64_t token) {
        return element<float>(tensor, 0, token % tensor->ne[1], token / tensor->ne[1] % tensor->ne[2], token / tensor->ne[1] / tensor->ne[2]);
    }

    void multiply(int64_t row, const char * packed, int64_t first_token, int n_tokens) const {
        const Rows rows = { weights_->type, data_ + row * weights_->nb[1], weights_->nb[1], std::min(task_rows_, weights_->ne[1] - row), weights_->ne[0] };
        const int at_once = int(divided_up(n_tokens, divided_up(n_tokens, MAX_KERNEL_INPUTS)));
        float products[TASK_OUTPUTS];
        for (int first = 0; first < n_tokens; first += at_once) {
            const int count = std::min(at_once, n_tokens - first);
            const void * inputs[MAX_KERNEL_INPUTS];
            for (int i = 0; i < count; ++i) {
                inputs[i] = packed + (first + i) * input_size_;
            }
            kernel_.dot(rows, inputs, count, products);
            for (int i = 0; i < count; ++i) {
                std::copy_n(products + i * rows.count, rows.count, element<float>(out_, row, first_token + first + i));
            }
        }
    }

    const ggml_tensor * out_, * weights_, * inputs_;
    const char * data_;
    const RowKernel kernel_;
    const int64_t n_tokens_;
    const size_t input_size_;
    int64_t task_rows_;
    std::vector<Pass> passes_;
};

} // namespace

void rewrite_mul_mat(Rewrite & rewrite, int index) {
    const ggml_tensor * out = rewrite.node(index), * weights = out->src[0], * inputs = out->src[1];
    const RowKernel kernel = rewrite.set.own(weights->type);
    const ggml_backend_buffer_t buffer = base_of(weights)->buffer; // not a host's, if llama.cpp has repacked them
    if (kernel.dot && ggml_is_matrix(weights) && ggml_is_contiguous(weights) && buffer && ggml_backend_buffer_is_host(buffer) &&
        inputs->type == GGML_TYPE_F32 && inputs->nb[0] == sizeof(float) && out->type == GGML_TYPE_F32 && ggml_is_contiguous(out)) {
        const char * copy = interleaved_copy_of(weights);
        rewrite.replace(index, std::make_unique<MulMat>(out, copy ? copy : element<char>(weights, 0), RowKernel{ kernel.pack, copy ? kernel.dot_interleaved : kernel.dot }, rewrite.n_threads));
    }
}

} // namespace lh
