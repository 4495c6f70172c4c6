// Reads experts from disk a few ahead of their uploads to one GPU.
#pragma once

#include "disk/ram_cache.hpp"

namespace lh {

class UploadFeed {
public:
    explicit UploadFeed(RamCache & ram) : ram_(ram) {}

    // In the order of the uploads, an expert's matrices one after another.
    void push(ExpertId id, const std::vector<ggml_tensor *> & matrices) {
        queue_.push_back({ id, &matrices });
        read_ahead();
    }

    // Waits for the next matrix, which stays until pop().
    const char * front() { return ram_.data(queue_.front().id, (*queue_.front().matrices)[n_sent_]); }

    void pop() {
        if (++n_sent_ == queue_.front().matrices->size()) {
            ram_.release(queue_.front().id);
            queue_.pop_front();
            n_sent_ = 0;
            --n_held_;
            read_ahead();
        }
    }

private:
    struct Queued {
        ExpertId id;
        const std::vector<ggml_tensor *> * matrices;
    };

    void read_ahead() {
        for (; n_held_ < queue_.size() && int(n_held_) < ram_.upload_window(); ++n_held_) {
            ram_.hold(queue_[n_held_].id, /* n_uses */ 0);
        }
    }

    RamCache & ram_;
    std::deque<Queued> queue_;
    size_t n_held_ = 0; // from the front
    size_t n_sent_ = 0; // of the first expert's matrices
};

} // namespace lh
