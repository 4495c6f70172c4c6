// Measures the CPU on experts of Qwen3.6-35B-A3B's shape, too many of them for any cache to hold.
#include "base/failure.hpp"
#include "base/host_model.hpp"
#include "cpu/kernel_rates.hpp"
#include "cpu/miss_op.hpp"
#include "probe/workload.hpp"

#include <cstring>
#include <numeric>
#include <random>

namespace lh {

namespace {

constexpr int64_t WIDTH = 2048, EXPERT_WIDTH = 512, N_EXPERTS = 192;

std::vector<float> random_values(size_t count) {
    std::mt19937 random(0);
    std::vector<float> values(count);
    std::generate(values.begin(), values.end(), [&] { return std::normal_distribution<float>(0, 0.05f)(random); });
    return values;
}

void fill(ggml_tensor * tensor) {
    const int64_t n_distinct = std::min<int64_t>(64, ggml_nrows(tensor));
    char * data = static_cast<char *>(tensor->data);
    const std::vector<float> importance(tensor->ne[0], 1);
    ggml_quantize_chunk(tensor->type, random_values(n_distinct * tensor->ne[0]).data(), data, 0, n_distinct, tensor->ne[0], importance.data());
    for (int64_t row = n_distinct; row < ggml_nrows(tensor); ++row) {
        std::memcpy(data + row * tensor->nb[1], data + row % n_distinct * tensor->nb[1], tensor->nb[1]);
    }
}

void read_every_line(ggml_tensor * out, int thread, int n_threads, void *) {
    size_t total = 0;
    for (int part = 0; part < 3; ++part) {
        const size_t share = ggml_nbytes(out->src[part]) / n_threads;
        const volatile char * data = static_cast<const char *>(out->src[part]->data) + thread * share;
        for (size_t offset = 0; offset < share; offset += 64) {
            (void) data[offset];
        }
        total += ggml_nbytes(out->src[part]);
    }
    if (HostModel * host = thread == 0 ? host_model() : nullptr) {
        host->read(total);
    }
}

// Every expert is used once, by a run of layers in each of which all the tokens miss the same experts.
class ExpertLayers {
public:
    ExpertLayers(int n_threads, int n_tokens, int n_missed, ggml_type up_type, ggml_type down_type) : work_(Workload::on_cpu(n_threads)) {
        ggml_context * ctx = work_.ctx();
        ggml_tensor * parts[] = { ggml_new_tensor_3d(ctx, up_type, WIDTH, EXPERT_WIDTH, N_EXPERTS),
                                  ggml_new_tensor_3d(ctx, up_type, WIDTH, EXPERT_WIDTH, N_EXPERTS),
                                  ggml_new_tensor_3d(ctx, down_type, EXPERT_WIDTH, WIDTH, N_EXPERTS) };
        const auto matrix = [&](int part) { return ExpertMatrix{ parts[part], kernel_for(chosen_instruction_set(), parts[part]->type) }; };
        weights_ = { matrix(0), matrix(1), matrix(2), {} };
        ggml_tensor * input = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, WIDTH, n_tokens);
        ggml_tensor * router = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 1, n_missed, n_tokens);
        reading_ = work_.graph_of(ggml_custom_4d(ctx, GGML_TYPE_F32, 1, 1, 1, 1, parts, 3, read_every_line, GGML_N_TASKS_MAX, nullptr));
        fused_ = ggml_new_graph(ctx);
        stock_ = ggml_new_graph(ctx);
        std::vector<ggml_tensor *> ids(N_EXPERTS / n_missed);
        for (ggml_tensor *& layer : ids) {
            layer = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, n_missed, n_tokens);
            ggml_build_forward_expand(fused_, op_.build(ctx, weights_, { input, layer, router }, run_op, this));
            ggml_build_forward_expand(stock_, stock_layer(parts, input, layer, router));
        }
        work_.allocate();
        for (ggml_tensor * tensor : { parts[0], parts[1], parts[2], input, router }) {
            fill(tensor);
        }
        std::vector<int32_t> order(N_EXPERTS);
        std::iota(order.begin(), order.end(), 0);
        std::shuffle(order.begin(), order.end(), std::mt19937(0));
        for (size_t layer = 0; layer < ids.size(); ++layer) {
            for (int token = 0; token < n_tokens; ++token) {
                ggml_backend_tensor_set(ids[layer], &order[layer * n_missed], token * ids[layer]->nb[1], ids[layer]->nb[1]);
            }
        }
        gigabytes_ = double(ggml_nbytes(parts[0]) + ggml_nbytes(parts[1]) + ggml_nbytes(parts[2])) / 1e9;
    }

    lh_cpu_rates measure() const {
        return { gigabytes_ / work_.seconds(reading_, 1), gigabytes_ / work_.seconds(fused_, 1), gigabytes_ / work_.seconds(stock_, 1) };
    }

private:
    static void run_op(ggml_tensor * out, int, int n_threads, void * user_data) {
        static const std::vector<int32_t> no_slots(N_EXPERTS, -1);
        auto & self = *static_cast<ExpertLayers *>(user_data);
        self.op_.run(self.weights_, no_slots.data(), out, n_threads);
    }

    // The nodes of llm_graph_context::build_moe_ffn.
    ggml_tensor * stock_layer(ggml_tensor ** parts, ggml_tensor * input, ggml_tensor * ids, ggml_tensor * router) const {
        ggml_context * ctx = work_.ctx();
        input = ggml_reshape_3d(ctx, input, WIDTH, 1, input->ne[1]);
        ggml_tensor * hidden = ggml_swiglu_split(ctx, ggml_mul_mat_id(ctx, parts[0], input, ids), ggml_mul_mat_id(ctx, parts[1], input, ids));
        ggml_tensor * each = ggml_mul(ctx, ggml_mul_mat_id(ctx, parts[2], hidden, ids), router), * sum = nullptr;
        for (int64_t k = 0; k < ids->ne[0]; ++k) {
            ggml_tensor * one = ggml_view_2d(ctx, each, WIDTH, each->ne[2], each->nb[2], k * each->nb[1]);
            sum = sum ? ggml_add(ctx, sum, one) : one;
        }
        return sum;
    }

    Workload work_;
    ExpertWeights weights_;
    MissOp op_;
    ggml_cgraph * reading_, * fused_, * stock_;
    double gigabytes_;
};

} // namespace

} // namespace lh

bool lh_measure_cpu(int n_threads, int n_tokens, int n_missed, int up_type, int down_type, lh_cpu_rates * rounds, int n_rounds) {
    return lh::logging_failure([&] {
        const lh::ExpertLayers layers(n_threads, n_tokens, n_missed, ggml_type(up_type), ggml_type(down_type));
        std::generate_n(rounds, n_rounds, [&] { return layers.measure(); });
    });
}

double lh_reference_gbps(int type, int n_tokens, bool fused) {
    return 1 / lh::reference_seconds_per_gb(ggml_type(type), n_tokens, fused);
}

const char * lh_cpu_kernels(void) {
    const char * name = nullptr;
    lh::logging_failure([&] { name = lh::chosen_instruction_set().name; });
    return name;
}
