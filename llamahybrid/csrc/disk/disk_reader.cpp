#include "disk/disk_reader.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace lh {

namespace {

constexpr int N_THREADS = 6;      // two experts' matrices
constexpr int N_IDLE_READERS = 2; // an urgent read queues behind theirs in the drive

} // namespace

HugePages allocate_sectors(size_t size) {
    HugePages memory = allocate_huge_pages(size); // a direct read pins its pages one by one
    if (!memory) {
        throw std::runtime_error("cannot allocate " + std::to_string(size >> 20) + " MiB of RAM for experts; lower moe_ram_mib");
    }
    return memory;
}

DiskReader::DiskReader() {
    for (int i = 0; i < N_THREADS; ++i) {
        threads_.emplace_back(&DiskReader::work, this, i < N_IDLE_READERS);
    }
}

DiskReader::~DiskReader() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread & thread : threads_) {
        thread.join();
    }
}

void DiskReader::post(Read & read, bool urgent) {
    {
        std::lock_guard lock(mutex_);
        read.state = urgent ? Read::URGENT : Read::WHEN_IDLE;
        (urgent ? urgent_ : when_idle_).push_back(&read);
    }
    urgent ? posted_.notify_one() : posted_.notify_all();
}

void DiskReader::hurry(Read & read) {
    if (withdraw(read)) {
        post(read, /* urgent */ true);
    }
}

void DiskReader::cancel(Read & read) {
    withdraw(read);
    wait(read);
}

bool DiskReader::withdraw(Read & read) {
    std::lock_guard lock(mutex_);
    if (read.state != Read::WHEN_IDLE) {
        return false;
    }
    when_idle_.erase(std::find(when_idle_.begin(), when_idle_.end(), &read));
    read.state = Read::DONE;
    return true;
}

void DiskReader::wait(Read & read) {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [&] { return read.state == Read::DONE; });
}

std::string DiskReader::failure() const {
    std::lock_guard lock(mutex_);
    return failure_;
}

void DiskReader::work(bool reads_when_idle) {
    std::unique_lock lock(mutex_);
    while (true) {
        posted_.wait(lock, [&] { return stopping_ || !urgent_.empty() || (reads_when_idle && !when_idle_.empty()); });
        if (stopping_) {
            return;
        }
        std::deque<Read *> & queue = urgent_.empty() ? when_idle_ : urgent_;
        Read & read = *queue.front();
        queue.pop_front();
        read.state = Read::RUNNING;
        std::string failure = failure_;
        lock.unlock();

        try {
            if (failure.empty()) { // a dying drive may take a minute to refuse each read
                read.file->read(read.offset, read.size, read.to);
                bytes_read_ += read.size;
            }
        } catch (const std::exception & error) {
            failure = error.what();
        }
        if (!failure.empty()) {
            std::memset(read.to, 0, read.size);
        }

        lock.lock();
        failure_ = failure_.empty() ? failure : failure_;
        read.state = Read::DONE;
        arrived_.notify_all();
    }
}

} // namespace lh
