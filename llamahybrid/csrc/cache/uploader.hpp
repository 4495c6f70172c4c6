// Copies experts to one device through a ring of pinned memory. It has no thread, which would take a
// core from the CPU's misses: the caller sends a share whenever it would otherwise wait.
#pragma once

#include "disk/upload_feed.hpp"
#include "ggml-cpp.h"

#include <array>
#include <deque>
#include <vector>

namespace lh {

struct Upload {
    ggml_tensor * to;
    size_t offset;
    const char * data;
    size_t size;
    bool pinned;
    UploadFeed * feed = nullptr; // gives the data, when its turn comes
    ggml_backend_event_t sent = nullptr; // is recorded after it
};

// Pinned if the device has such memory; warns if it has and the driver refuses.
ggml_backend_buffer_ptr allocate_pinned(ggml_backend_dev_t device, size_t size);

class Uploader {
public:
    explicit Uploader(ggml_backend_dev_t device);
    ~Uploader();

    // For a stream of the uploader's own, in this many shares.
    void post(const std::vector<Upload> & uploads, size_t n_shares);
    // Behind what is still unsent, and followed by the event if there is one. send_until() records that at the latest.
    void append(std::vector<Upload> uploads, ggml_backend_event_t event);
    void send_until(ggml_backend_event_t event);
    void send_share() { send(share_); }
    void send_rest() { send(SIZE_MAX); }
    void wait();

    // Queues a copy on another stream, and blocks only while the ring is full.
    void send_on(ggml_backend_t stream, Upload upload);

private:
    struct Chunk {
        ggml_backend_event_ptr arrived; // null where the backend has no events
        bool in_flight = false;
    };

    void send(size_t most);
    size_t send_chunk(ggml_backend_t stream, Upload & upload, size_t most);
    void send_through_ring(ggml_backend_t stream, const Upload & upload, size_t size);
    static void wait_for(Chunk & chunk);

    ggml_backend_ptr stream_;
    ggml_backend_buffer_ptr ring_;
    std::array<Chunk, 8> chunks_;
    size_t n_sent_ = 0;
    std::deque<Upload> unsent_;
    size_t share_ = 0;
    bool posted_ = false;
};

} // namespace lh
