// Keeps a profile file up to date: now and then while the model runs, on request, and at the end.
#pragma once

#include "cache/profile_file.hpp"

#include <chrono>
#include <future>
#include <mutex>
#include <string>

namespace lh {

class ProfileKeeper {
public:
    ProfileKeeper(const std::string & utf8_path, ProfileShape shape);
    ~ProfileKeeper();

    // Warns of a file that it cannot use, and never writes to that file.
    std::optional<std::vector<float>> load();

    // Called after each batch. Only copies; a save that is due runs on another thread.
    void update(const std::vector<float> & scores);

    // Safe on any thread.
    void save();
    static void save_all();

private:
    std::filesystem::path path_;
    ProfileShape shape_;
    std::chrono::duration<double> interval_;
    std::chrono::steady_clock::time_point last_save_ = std::chrono::steady_clock::now();
    bool usable_ = true;

    std::mutex scores_mutex_;
    std::vector<float> scores_;
    uint64_t version_ = 0;

    std::mutex file_mutex_;
    uint64_t saved_version_ = 0;
    std::string last_failure_;

    std::future<void> background_save_;
};

} // namespace lh
