// The prompt cache's tier on disk. A file never changes once it has its name, so processes share the folder without locks.
// A thread does the writing; all else belongs to the caller's thread.
#pragma once

#include "prompt_cache/tier.hpp"

#include <deque>
#include <filesystem>
#include <future>
#include <mutex>
#include <string>

namespace lh {

class Folder {
public:
    Folder(std::filesystem::path path, size_t budget);
    ~Folder();

    Tier & pieces() { return pieces_; }

    // Learns what other processes have written and removed.
    void refresh();

    // Whether so much waits to be written that more would only fill the RAM.
    bool is_behind();
    // False if the budget has no room for it.
    bool save(Piece piece);
    // Null if it is damaged or gone; it is then forgotten.
    std::shared_ptr<const Bytes> load(const Piece & piece);
    void touch(const std::vector<Piece *> & used);

    // Waits for the writing, and then holds the folder to its budget.
    void flush();

private:
    void in_background(std::function<void()> job);
    void work();
    void wait();
    void remove_file(const std::string & name);

    std::filesystem::path path_;
    Tier pieces_;
    std::filesystem::file_time_type listed_at_ = std::filesystem::file_time_type::min();
    std::map<std::string, std::weak_ptr<const Piece>> unwritten_; // by name; expired once written

    std::mutex mutex_;
    std::deque<std::function<void()>> jobs_;
    bool is_working_ = false;
    bool has_warned_ = false; // the worker's own
    std::future<void> worker_;
};

} // namespace lh
