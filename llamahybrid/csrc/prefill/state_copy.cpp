#include "prefill/state_copy.hpp"

#include <algorithm>
#include <cstring>

namespace lh {

void StateCopy::write(const void * data, size_t size) {
    for (size_t i = 0; i < size; ++i) {
        metadata_.emplace_back(size_++, static_cast<const uint8_t *>(data)[i]);
    }
}

void StateCopy::write_tensor(ggml_tensor * tensor, size_t offset, size_t size) {
    parts_[placement_.last_segment_using(tensor)].push_back({ tensor, offset, size, size_ });
    size_ += size;
}

size_t StateCopy::staging_bytes() const {
    size_t most = 0;
    for (const auto & [segment, parts] : parts_) {
        size_t bytes = 0;
        for (const Part & part : parts) {
            bytes += part.size;
        }
        most = std::max(most, bytes);
    }
    return most;
}

void StateCopy::start(int segment, char * staging, const std::function<ggml_backend_t(const ggml_tensor *)> & backend_of) {
    for (const Part & part : parts_[segment]) {
        if (ggml_backend_t gpu = backend_of(part.tensor)) {
            ggml_backend_tensor_get_async(gpu, part.tensor, staging, part.offset, part.size);
        } else {
            ggml_backend_tensor_get(part.tensor, staging, part.offset, part.size);
        }
        staging += part.size;
    }
}

void StateCopy::finish(int segment, const char * staging) {
    state_.resize(size_);
    for (const Part & part : parts_[segment]) {
        std::memcpy(state_.data() + part.place, staging, part.size);
        staging += part.size;
    }
}

std::vector<uint8_t> StateCopy::take() {
    for (const auto & [place, byte] : metadata_) {
        state_[place] = byte;
    }
    return std::move(state_);
}

} // namespace lh
