#include "cache/uploader.hpp"

#include "base/host_model.hpp"
#include "base/log.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace lh {

namespace {

constexpr size_t CHUNK_SIZE = 1024 * 1024;

} // namespace

ggml_backend_buffer_ptr allocate_pinned(ggml_backend_dev_t device, size_t size) {
    ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(device);
    ggml_backend_buffer_ptr buffer(ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), size));
    if (!buffer) {
        throw std::runtime_error("out of host memory for the hybrid cache");
    }
    if (pinned && ggml_backend_buffer_get_type(buffer.get()) != pinned) {
        warn(std::string(ggml_backend_dev_name(device)) + " refused pinned host memory, so copies to it will block and decoding will be slower");
    }
    return buffer;
}

Uploader::Uploader(ggml_backend_dev_t device) : stream_(ggml_backend_dev_init(device, nullptr)) {
    if (!stream_) {
        throw std::runtime_error(std::string("cannot open a second stream on ") + ggml_backend_dev_name(device));
    }
    ring_ = allocate_pinned(device, chunks_.size() * CHUNK_SIZE);
    ggml_backend_dev_props props;
    ggml_backend_dev_get_props(device, &props);
    for (Chunk & chunk : chunks_) {
        chunk.arrived.reset(props.caps.async && props.caps.events ? ggml_backend_event_new(device) : nullptr);
    }
}

Uploader::~Uploader() {
    ggml_backend_synchronize(stream_.get());
    std::for_each(chunks_.begin(), chunks_.end(), wait_for);
}

void Uploader::post(const std::vector<Upload> & uploads, size_t n_shares) {
    unsent_.insert(unsent_.end(), uploads.begin(), uploads.end());
    posted_ |= !uploads.empty();
    size_t total = 0;
    for (const Upload & upload : unsent_) {
        total += upload.size;
    }
    share_ = GGML_PAD(total / n_shares + 1, 4096);
    if (!chunks_[0].arrived) { // such a backend makes no promise about two streams
        wait();
    }
}

void Uploader::append(std::vector<Upload> uploads, ggml_backend_event_t event) {
    const bool is_next = unsent_.empty();
    uploads.back().sent = event;
    post(uploads, 1);
    if (is_next) {
        send_rest();
    }
}

void Uploader::send_until(ggml_backend_event_t event) {
    const auto last = std::find_if(unsent_.begin(), unsent_.end(), [&](const Upload & upload) { return upload.sent == event; });
    for (const size_t n_after = last == unsent_.end() ? unsent_.size() : unsent_.end() - last - 1; unsent_.size() > n_after;) {
        send(std::max<size_t>(unsent_.front().size, 1));
    }
}

void Uploader::wait() {
    if (std::exchange(posted_, false)) {
        send_rest();
        ggml_backend_synchronize(stream_.get());
    }
}

void Uploader::send(size_t most) {
    while (most > 0 && !unsent_.empty()) {
        Upload & upload = unsent_.front();
        upload.data = upload.data ? upload.data : upload.feed->front();
        most -= send_chunk(stream_.get(), upload, most);
        if (upload.size == 0) {
            if (upload.feed) {
                upload.feed->pop();
            }
            if (upload.sent) {
                ggml_backend_event_record(upload.sent, stream_.get());
            }
            unsent_.pop_front();
        }
    }
}

void Uploader::send_on(ggml_backend_t stream, Upload upload) {
    while (upload.size > 0) {
        send_chunk(stream, upload, SIZE_MAX);
    }
}

// Takes what it sends off the front of the upload, and returns its size.
size_t Uploader::send_chunk(ggml_backend_t stream, Upload & upload, size_t most) {
    const size_t size = std::min({ upload.size, most, CHUNK_SIZE });
    if (upload.pinned) {
        ggml_backend_tensor_set_async(stream, upload.to, upload.data, upload.offset, size);
    } else {
        send_through_ring(stream, upload, size);
    }
    upload.offset += size;
    upload.data += size;
    upload.size -= size;
    return size;
}

void Uploader::send_through_ring(ggml_backend_t stream, const Upload & upload, size_t size) {
    const size_t index = n_sent_++ % chunks_.size();
    Chunk & chunk = chunks_[index];
    wait_for(chunk);
    char * staged = static_cast<char *>(ggml_backend_buffer_get_base(ring_.get())) + index * CHUNK_SIZE;
    if (HostModel * host = host_model()) {
        host->staged(size);
    }
    ggml_backend_tensor_set_async(stream, upload.to, std::memcpy(staged, upload.data, size), upload.offset, size);
    if (chunk.arrived) {
        ggml_backend_event_record(chunk.arrived.get(), stream);
        chunk.in_flight = true;
    } else {
        ggml_backend_synchronize(stream);
    }
}

void Uploader::wait_for(Chunk & chunk) {
    if (std::exchange(chunk.in_flight, false)) {
        ggml_backend_event_synchronize(chunk.arrived.get());
    }
}

} // namespace lh
