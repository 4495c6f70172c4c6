#include "cache/profile_keeper.hpp"

#include "base/environment.hpp"
#include "base/log.hpp"
#include "cache/profile_signals.hpp"

#include <cstdlib>
#include <set>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace lh {

namespace {

struct LiveKeepers {
    std::mutex mutex;
    std::set<ProfileKeeper *> all;
};

// Never destroyed: a model may still be open when the process exits.
LiveKeepers & live() {
    static LiveKeepers * keepers = [] {
        std::atexit(ProfileKeeper::save_all);
#ifndef _WIN32 // a forked child would save old scores over its parent's
        pthread_atfork(nullptr, nullptr, [] { new (&live()) LiveKeepers; });
#endif
        return new LiveKeepers;
    }();
    return *keepers;
}

} // namespace

ProfileKeeper::ProfileKeeper(const std::string & utf8_path, ProfileShape shape) :
    path_(std::filesystem::absolute(std::filesystem::u8path(utf8_path))), // the program may change directory
    shape_(shape),
    interval_(environment::profile_save_seconds()) {
    std::lock_guard lock(live().mutex);
    live().all.insert(this);
    save_before_termination(save_all);
}

ProfileKeeper::~ProfileKeeper() {
    {
        std::lock_guard lock(live().mutex);
        live().all.erase(this);
    }
    if (background_save_.valid()) {
        background_save_.wait();
    }
    save();
}

std::optional<std::vector<float>> ProfileKeeper::load() {
    try {
        return read_profile(path_, shape_);
    } catch (const std::exception & error) {
        usable_ = false;
        warn("cannot use the profile " + path_.u8string() + ": " + error.what() +
             ". Starting cold; the file is left as it is and no profile is saved.");
        return std::nullopt;
    }
}

void ProfileKeeper::update(const std::vector<float> & scores) {
    if (!usable_) {
        return;
    }
    {
        std::lock_guard lock(scores_mutex_);
        scores_ = scores;
        ++version_;
    }
    const auto now = std::chrono::steady_clock::now();
    if (now - last_save_ >= interval_ &&
        (!background_save_.valid() || background_save_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)) {
        last_save_ = now;
        background_save_ = std::async(std::launch::async, [this] { save(); });
    }
}

void ProfileKeeper::save() {
    std::lock_guard file_lock(file_mutex_);
    std::unique_lock scores_lock(scores_mutex_);
    const uint64_t version = version_;
    const std::vector<float> scores = scores_;
    scores_lock.unlock();
    if (version == saved_version_) {
        return;
    }
    try {
        write_profile(path_, shape_, scores);
        saved_version_ = version;
        last_failure_.clear();
    } catch (const std::exception & error) {
        if (last_failure_ != error.what()) {
            last_failure_ = error.what();
            warn("cannot save the profile " + path_.u8string() + ": " + last_failure_ + ". The file is left as it was.");
        }
    }
}

void ProfileKeeper::save_all() {
    std::lock_guard lock(live().mutex);
    for (ProfileKeeper * keeper : live().all) {
        keeper->save();
    }
}

} // namespace lh
