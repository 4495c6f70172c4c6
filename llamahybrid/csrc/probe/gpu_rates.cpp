// Measures a GPU and its PCIe link through ordinary ggml calls, so the emulated device gives its modelled rates.
#include "base/failure.hpp"
#include "cache/uploader.hpp"
#include "memory/free_vram.hpp"
#include "probe/workload.hpp"

namespace lh {

namespace {

constexpr int64_t WIDTH = 4096, BATCH = 256, BATCH_ROWS = 2048;
constexpr size_t MATRIX_BYTES = 256 << 20; // more than any card's L2 cache
constexpr size_t COPY_BYTES = 8 << 20;
constexpr int N_SMALL_KERNELS = 256, N_SMALL_COPIES = 32, N_SYNCS = 16;

void do_nothing(ggml_tensor *, int, int, void *) {}

// Layers whose experts take no time, so that only their CPU-GPU syncs are left.
double sync_seconds(ggml_backend_dev_t device, int n_threads) {
    const Workload gpu(device), cpu = Workload::on_cpu(n_threads);
    ggml_backend_t backends[] = { gpu.backend(), cpu.backend() };
    ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(device);
    ggml_backend_buffer_type_t memories[] = { ggml_backend_dev_buffer_type(device), pinned ? pinned : ggml_backend_cpu_buffer_type() };
    const ggml_backend_sched_ptr sched(ggml_backend_sched_new(backends, memories, 2, GGML_DEFAULT_GRAPH_SIZE, false, false));
    ggml_context * ctx = gpu.ctx();
    const auto on_gpu = [&](ggml_tensor * node) {
        ggml_backend_sched_set_tensor_backend(sched.get(), node, gpu.backend());
        return node;
    };
    ggml_tensor * state = on_gpu(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, WIDTH / 2));
    for (int layer = 0; layer < N_SYNCS; ++layer) {
        ggml_tensor * inputs[] = { on_gpu(ggml_sqr(ctx, state)), on_gpu(ggml_neg(ctx, state)) }; // as the input and the ids
        state = ggml_custom_4d(ctx, GGML_TYPE_F32, WIDTH / 2, 1, 1, 1, inputs, 2, do_nothing, GGML_N_TASKS_MAX, nullptr);
        ggml_backend_sched_set_tensor_backend(sched.get(), state, cpu.backend()); // a remote device claims every op
    }
    ggml_cgraph * graph = gpu.graph_of(state);
    if (!ggml_backend_sched_alloc_graph(sched.get(), graph)) {
        throw std::runtime_error("out of memory");
    }
    return least_seconds(6, [&] { ggml_backend_sched_graph_compute(sched.get(), graph); }) / N_SYNCS;
}

lh_gpu_rates measure(ggml_backend_dev_t device, int n_threads) {
    size_t free = 0, total = 0;
    lh_device_memory(device, &free, &total);
    Workload work(device);
    ggml_context * ctx = work.ctx();
    const auto product = [&](int64_t n_rows, int64_t n_tokens) {
        return ggml_mul_mat(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_Q8_0, WIDTH, n_rows), ggml_new_tensor_2d(ctx, GGML_TYPE_F32, WIDTH, n_tokens));
    };
    const int64_t n_rows = std::max<int64_t>(BATCH_ROWS, int64_t(std::min(MATRIX_BYTES, free / 4) / ggml_row_size(GGML_TYPE_Q8_0, WIDTH)));
    ggml_tensor * one_token = product(n_rows, 1), * many_tokens = product(BATCH_ROWS, BATCH);
    ggml_tensor * small = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, WIDTH / 2), * once = ggml_sqr(ctx, small), * chain = small;
    for (int i = 0; i < N_SMALL_KERNELS; ++i) {
        chain = ggml_sqr(ctx, chain);
    }
    ggml_cgraph * single = work.graph_of(once);
    work.allocate();

    const ggml_backend_buffer_ptr pinned_buffer = allocate_pinned(device, COPY_BYTES);
    void * pinned = ggml_backend_buffer_get_base(pinned_buffer.get());
    ggml_backend_buffer_clear(pinned_buffer.get(), 0);
    const std::vector<char> pageable(COPY_BYTES);
    const auto upload_gbps = [&](const void * source) {
        return COPY_BYTES / 1e9 / least_seconds(4, [&] { ggml_backend_tensor_set(one_token->src[0], source, 0, COPY_BYTES); });
    };

    lh_gpu_rates rates;
    rates.pcie_gbps = upload_gbps(pinned);
    rates.pageable_gbps = upload_gbps(pageable.data());
    rates.vram_gbps = double(ggml_nbytes(one_token->src[0])) / 1e9 / work.seconds(work.graph_of(one_token), 4);
    rates.tflops = 2.0 * WIDTH * BATCH * BATCH_ROWS / 1e12 / work.seconds(work.graph_of(many_tokens), 3);
    rates.kernel_us = 1e6 * work.seconds(work.graph_of(chain), 6) / N_SMALL_KERNELS;
    rates.round_trip_us = 1e6 * least_seconds(20, [&] {
        ggml_backend_tensor_set(small, pinned, 0, ggml_nbytes(small));
        ggml_backend_graph_compute(work.backend(), single);
        ggml_backend_tensor_get(once, pinned, 0, ggml_nbytes(once));
    });
    rates.copy_us = 1e6 / N_SMALL_COPIES * least_seconds(6, [&] {
        for (int i = 0; i < N_SMALL_COPIES; ++i) {
            ggml_backend_tensor_get_async(work.backend(), once, pinned, 0, ggml_nbytes(once));
        }
        ggml_backend_synchronize(work.backend());
    });
    rates.launch_us = 1e6 * least_seconds(20, [&] { ggml_backend_graph_compute_async(work.backend(), single); });
    ggml_backend_synchronize(work.backend());
    rates.sync_us = 1e6 * sync_seconds(device, n_threads);
    return rates;
}

} // namespace

} // namespace lh

bool lh_measure_gpu(void * device, int n_threads, lh_gpu_rates * out) {
    return lh::logging_failure([&] { *out = lh::measure(static_cast<ggml_backend_dev_t>(device), n_threads); });
}
