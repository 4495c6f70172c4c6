#include "picked_rows.hpp"

#include "row_kernel.hpp"

#include <vector>

namespace lh {

namespace {

constexpr int64_t ROWS_AHEAD = 4;

struct alignas(64) CacheLine {
    char bytes[64];
};

// The rows are scattered, so the hardware cannot guess the next.
void prefetch([[maybe_unused]] const char * row, [[maybe_unused]] size_t size) {
#ifdef __GNUC__
    for (size_t at = 0; at < size; at += sizeof(CacheLine)) {
        __builtin_prefetch(row + at);
    }
#endif
}

void run(ggml_tensor * out, int thread, int n_threads, void * user_data) {
    const auto * matrix = static_cast<const ggml_tensor *>(user_data);
    const auto * ids = static_cast<const int32_t *>(out->src[0]->data);
    const size_t stride = matrix->nb[1];
    const auto row = [&](int64_t i) { return static_cast<const char *>(matrix->data) + ids[i] * stride; };

    // The tuned kernels would prefetch each row's neighbours.
    const RowKernel kernel = ggml_row_kernel(matrix->type);
    std::vector<CacheLine> packed(packed_size(matrix->ne[0]) / sizeof(CacheLine));
    kernel.pack(static_cast<const float *>(out->src[1]->data), packed.data(), matrix->ne[0]);
    const void * input = packed.data();

    const int64_t end = out->ne[0] * (thread + 1) / n_threads;
    for (int64_t i = out->ne[0] * thread / n_threads; i < end; ++i) {
        if (i + ROWS_AHEAD < end) {
            prefetch(row(i + ROWS_AHEAD), stride);
        }
        kernel.dot({ matrix->type, row(i), stride, 1, matrix->ne[0] }, &input, 1, static_cast<float *>(out->data) + i);
    }
}

} // namespace

ggml_tensor * mul_picked_rows(ggml_context * ctx, ggml_tensor * matrix, ggml_tensor * ids, ggml_tensor * vector) {
    ggml_tensor * sources[] = { ids, vector };
    return ggml_custom_4d(ctx, GGML_TYPE_F32, ids->ne[0], 1, 1, 1, sources, 2, run, GGML_N_TASKS_MAX, matrix);
}

} // namespace lh
