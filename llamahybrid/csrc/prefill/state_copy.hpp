// A checkpoint between two ubatches of a pass. No moment has the whole state, so each layer's part is copied as the ubatch leaves that layer.
#pragma once

#include "llama-io.h"
#include "prefill/placement.hpp"

#include <functional>

namespace lh {

// Give it to llama.cpp's writer once the ubatch has been applied to the memory.
class StateCopy final : public llama_io_write_i {
public:
    explicit StateCopy(const Placement & placement) : placement_(placement) {}

    void write(const void * data, size_t size) override;
    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override;
    size_t n_bytes() override { return size_; }

    size_t staging_bytes() const;
    // Queues the copies that follow this segment. `backend_of` gives a tensor's GPU, or null. `staging` is pinned.
    void start(int segment, char * staging, const std::function<ggml_backend_t(const ggml_tensor *)> & backend_of);
    // Once they have arrived.
    void finish(int segment, const char * staging);

    std::vector<uint8_t> take();

private:
    struct Part {
        const ggml_tensor * tensor;
        size_t offset, size, place;
    };

    const Placement & placement_;
    size_t size_ = 0;
    std::vector<std::pair<size_t, uint8_t>> metadata_;
    std::map<int, std::vector<Part>> parts_; // by segment
    std::vector<uint8_t> state_;
};

} // namespace lh
