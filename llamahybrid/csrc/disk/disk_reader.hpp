// Runs reads on threads of its own. They sleep on the disk, so they take no core from the experts.
#pragma once

#include "disk/direct_file.hpp"
#include "memory/pages.hpp"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace lh {

struct Read {
    const DirectFile * file = nullptr;
    uint64_t offset = 0;
    size_t size = 0;
    char * to = nullptr;
    enum { DONE, URGENT, WHEN_IDLE, RUNNING } state = DONE; // the reader's
};

// Memory that direct reads can fill.
HugePages allocate_sectors(size_t size);

// A read that fails gives zeros, which are valid weights of every type, and so does each one after it.
// So the graph runs to its end, and whoever ran it asks for failure().
class DiskReader {
public:
    DiskReader();
    ~DiskReader();

    void post(Read & read, bool urgent);
    void hurry(Read & read);
    void wait(Read & read);
    // Afterwards nothing writes to its memory.
    void cancel(Read & read);

    std::string failure() const; // empty if there was none
    uint64_t bytes_read() const { return bytes_read_; }

private:
    void work(bool reads_when_idle);
    bool withdraw(Read & read);

    mutable std::mutex mutex_;
    std::condition_variable posted_, arrived_;
    std::deque<Read *> urgent_, when_idle_;
    std::string failure_;
    bool stopping_ = false;
    std::atomic<uint64_t> bytes_read_{ 0 };
    std::vector<std::thread> threads_;
};

} // namespace lh
