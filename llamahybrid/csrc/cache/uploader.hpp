// Copies experts to one device from a thread and a stream of its own.
#pragma once

#include "emulator/hooks.hpp"
#include "ggml-cpp.h"

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace lh {

struct Upload {
    ggml_tensor * bank;
    size_t offset;
    const char * data;
    size_t size;
    bool pinned;
};

// Pinned if the device has such memory; warns if it has and the driver refuses.
ggml_backend_buffer_ptr allocate_pinned(ggml_backend_dev_t device, size_t size);

class Uploader {
public:
    explicit Uploader(ggml_backend_dev_t device);
    ~Uploader();

    // Starts the copies in the background. The last ones must have been waited for.
    void post(std::vector<Upload> uploads);
    void wait();

    // Copies at the link's full rate, for when nothing else wants the link.
    void copy_now(const std::vector<Upload> & uploads);

private:
    void serve();
    void copy(const std::vector<Upload> & uploads, size_t chunk_size);
    void announce(Handoff phase) const;

    ggml_backend_dev_t device_;
    ggml_backend_ptr stream_;
    ggml_backend_buffer_ptr ring_;
    HandoffHook hook_;

    std::mutex mutex_;
    std::condition_variable changed_;
    std::vector<Upload> posted_; // empty once they have arrived
    bool unjoined_ = false;
    bool closing_ = false;
    std::thread thread_;
};

} // namespace lh
