#include "draft/clusters.hpp"

#include "llama-mmap.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

namespace lh {

namespace {

class File {
public:
    explicit File(const char * path) : bytes_(path, "rb") {
        ggml_context * shapes = nullptr;
        header_.reset(gguf_init_from_file(path, { /* no_alloc */ true, &shapes }));
        shapes_.reset(shapes);
        if (!header_) {
            throw std::runtime_error(std::string(path) + " is not a GGUF");
        }
    }

    const ggml_tensor * find(const char * name, const char * in_an_assistant) const {
        const ggml_tensor * found = ggml_get_tensor(shapes_.get(), name);
        return found || !in_an_assistant ? found : ggml_get_tensor(shapes_.get(), in_an_assistant);
    }

    template <typename T> std::vector<T> read(const ggml_tensor * tensor) {
        std::vector<T> values(ggml_nbytes(tensor) / sizeof(T));
        bytes_.seek(gguf_get_data_offset(header_.get()) + gguf_get_tensor_offset(header_.get(), gguf_find_tensor(header_.get(), tensor->name)), SEEK_SET);
        bytes_.read_raw(values.data(), ggml_nbytes(tensor));
        return values;
    }

private:
    llama_file bytes_;
    gguf_context_ptr header_;
    ggml_context_ptr shapes_;
};

template <typename T> std::vector<int32_t> as_rows(const std::vector<T> & values, int64_t n_rows) {
    if (!std::all_of(values.begin(), values.end(), [&](T row) { return row >= 0 && row < T(n_rows); })) {
        throw std::runtime_error("the clusters name rows that the drafter's head lacks");
    }
    return std::vector<int32_t>(values.begin(), values.end());
}

ggml_backend_buffer_type_t plain_memory_beside(const ggml_tensor * weights) {
    if (ggml_backend_buffer_is_host(weights->buffer)) {
        return ggml_backend_cpu_buffer_type();
    }
    ggml_backend_buffer_type_t buft = ggml_backend_buffer_get_type(weights->buffer);
    ggml_backend_dev_t device = ggml_backend_buft_get_device(buft);
    if (!device || buft != ggml_backend_dev_buffer_type(device)) {
        throw std::runtime_error(std::string("the head's rows cannot be read one by one from ") + ggml_backend_buft_name(buft));
    }
    return buft;
}

} // namespace

Clusters::Clusters(const char * path, const ggml_tensor * head) : tensors_(ggml_init({ 3 * ggml_tensor_overhead(), nullptr, /* no_alloc */ true })) {
    File file(path);
    const ggml_tensor * stored_centroids = file.find("centroids", "masked_embd_centroids.weight");
    const ggml_tensor * stored_members = file.find("members", "masked_embd_ordering"), * stored_biases = file.find("biases", nullptr);
    const int64_t count = stored_centroids ? ggml_nrows(stored_centroids) : 0;
    if (count == 0 || stored_centroids->ne[0] != head->ne[0] || !stored_members || ggml_nelements(stored_members) % count != 0 ||
        (stored_biases && ggml_nbytes(stored_biases) != count * sizeof(float))) {
        throw std::runtime_error("the clusters do not fit the drafter's head");
    }
    const std::vector<int32_t> rows = stored_members->type == GGML_TYPE_F32 ? as_rows(file.read<float>(stored_members), head->ne[1]) :
                                      stored_members->type == GGML_TYPE_I64 ? as_rows(file.read<int64_t>(stored_members), head->ne[1]) :
                                                                              as_rows(file.read<int32_t>(stored_members), head->ne[1]);
    centroids = ggml_new_tensor_2d(tensors_.get(), stored_centroids->type, head->ne[0], count);
    biases = ggml_new_tensor_1d(tensors_.get(), GGML_TYPE_F32, count);
    members = ggml_new_tensor_2d(tensors_.get(), GGML_TYPE_I32, int64_t(rows.size()) / count, count);
    buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(tensors_.get(), plain_memory_beside(head)));
    if (!buffer_) {
        throw std::runtime_error("there is no room for the clusters");
    }
    ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_set(centroids, file.read<char>(stored_centroids).data(), 0, ggml_nbytes(centroids));
    ggml_backend_tensor_set(biases, (stored_biases ? file.read<float>(stored_biases) : std::vector<float>(count)).data(), 0, ggml_nbytes(biases));
    ggml_backend_tensor_set(members, rows.data(), 0, ggml_nbytes(members));
}

} // namespace lh
