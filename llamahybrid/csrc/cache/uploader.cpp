#include "uploader.hpp"

#include "log.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace lh {

namespace {

// An activation that arrives behind a chunk waits for all of it.
constexpr size_t BACKGROUND_CHUNK = 256 * 1024;
constexpr size_t BULK_CHUNK = 2 * 1024 * 1024;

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

Uploader::Uploader(ggml_backend_dev_t device) :
    device_(device),
    stream_(ggml_backend_dev_init(device, nullptr)),
    ring_(allocate_pinned(device, 2 * BULK_CHUNK)),
    hook_(reinterpret_cast<HandoffHook>(ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), HANDOFF_HOOK))) {
    if (!stream_) {
        throw std::runtime_error(std::string("cannot open a second stream on ") + ggml_backend_dev_name(device));
    }
    ggml_backend_dev_props props;
    ggml_backend_dev_get_props(device, &props);
    // A backend without events makes no promise about two streams: post() then copies by itself.
    if (props.caps.async && props.caps.events) {
        thread_ = std::thread([this] { serve(); });
    }
}

Uploader::~Uploader() {
    if (!thread_.joinable()) {
        return;
    }
    wait();
    {
        std::lock_guard lock(mutex_);
        closing_ = true;
    }
    changed_.notify_all();
    thread_.join();
}

void Uploader::post(std::vector<Upload> uploads) {
    if (!thread_.joinable() || uploads.empty()) {
        return copy_now(uploads);
    }
    announce(Handoff::POSTED);
    {
        std::lock_guard lock(mutex_);
        posted_ = std::move(uploads);
    }
    unjoined_ = true;
    changed_.notify_all();
}

void Uploader::wait() {
    if (!unjoined_) {
        return;
    }
    announce(Handoff::AWAITED);
    {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return posted_.empty(); });
    }
    unjoined_ = false;
    announce(Handoff::JOINED);
}

void Uploader::copy_now(const std::vector<Upload> & uploads) {
    copy(uploads, BULK_CHUNK);
}

void Uploader::serve() {
    std::unique_lock lock(mutex_);
    while (true) {
        changed_.wait(lock, [&] { return closing_ || !posted_.empty(); });
        if (closing_) {
            return;
        }
        lock.unlock();
        announce(Handoff::BEGUN);
        copy(posted_, BACKGROUND_CHUNK);
        announce(Handoff::ENDED);
        lock.lock();
        posted_.clear();
        changed_.notify_all();
    }
}

// One chunk is in flight while the next is staged in the other half of the ring.
void Uploader::copy(const std::vector<Upload> & uploads, size_t chunk_size) {
    char * ring = static_cast<char *>(ggml_backend_buffer_get_base(ring_.get()));
    size_t n_sent = 0;
    for (const Upload & upload : uploads) {
        const size_t n_chunks = (upload.size + chunk_size - 1) / chunk_size;
        const size_t even_size = GGML_PAD((upload.size + n_chunks - 1) / n_chunks, 64);
        for (size_t done = 0; done < upload.size; done += even_size) {
            const size_t size = std::min(even_size, upload.size - done);
            const void * source = upload.data + done;
            if (!upload.pinned) {
                source = std::memcpy(ring + n_sent % 2 * chunk_size, source, size);
            }
            if (n_sent++ > 0) {
                ggml_backend_synchronize(stream_.get());
            }
            ggml_backend_tensor_set_async(stream_.get(), upload.bank, source, upload.offset + done, size);
        }
    }
    if (n_sent > 0) {
        ggml_backend_synchronize(stream_.get());
    }
}

void Uploader::announce(Handoff phase) const {
    if (hook_) {
        hook_(device_, this, phase);
    }
}

} // namespace lh
