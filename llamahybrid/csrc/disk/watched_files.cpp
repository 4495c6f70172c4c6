#include "disk/watched_files.hpp"

#include "base/per_model.hpp"
#include "llama-impl.h"
#include "llama-model-loader.h"

#include <deque>
#include <filesystem>
#include <stdexcept>
#include <system_error>

#ifndef _WIN32
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace lh {

#ifdef _WIN32

std::shared_ptr<WatchedFiles> watch_files(const llama_model &, const llama_model_loader &) {
    return nullptr;
}

std::string file_change(const llama_model &) {
    return "";
}

void require_same_files(const llama_model &) {}

#else

namespace {

const timespec & time_written(const struct stat & status) {
#ifdef __APPLE__
    return status.st_mtimespec;
#else
    return status.st_mtim;
#endif
}

class WatchedFile {
public:
    WatchedFile(const llama_file & file, const std::string & path) :
        path_(std::filesystem::absolute(path)), descriptor_(fcntl(file.file_id(), F_DUPFD_CLOEXEC, 0)) {
        if (descriptor_ < 0 || fstat(descriptor_, &loaded_)) {
            throw std::runtime_error(failure(std::generic_category().message(errno)));
        }
    }
    WatchedFile(const WatchedFile &) = delete;
    ~WatchedFile() { close(descriptor_); }

    std::string change() const {
        struct stat now;
        if (fstat(descriptor_, &now)) {
            return failure(std::generic_category().message(errno));
        }
        if (now.st_size < loaded_.st_size) {
            return failure("it has become shorter");
        }
        const timespec & before = time_written(loaded_), & after = time_written(now);
        return before.tv_sec == after.tv_sec && before.tv_nsec == after.tv_nsec ? "" : failure("it has been changed");
    }

    void require_at_its_path() const {
        struct stat named, open;
        if (stat(path_.c_str(), &named) || fstat(descriptor_, &open) || named.st_ino != open.st_ino) {
            throw std::runtime_error(failure("it has been replaced since the model was loaded"));
        }
    }

private:
    std::string failure(const std::string & cause) const { return "cannot read weights from " + path_ + ": " + cause; }

    std::string path_;
    int descriptor_;
    struct stat loaded_;
};

PerModel<WatchedFiles> watched;

} // namespace

class WatchedFiles {
public:
    std::deque<WatchedFile> files;
    std::mutex mutex;
    std::string change;
};

std::shared_ptr<WatchedFiles> watch_files(const llama_model & model, const llama_model_loader & loader) {
    if (loader.mappings.empty()) {
        return nullptr;
    }
    const auto watch = std::make_shared<WatchedFiles>();
    for (size_t index = 0; index < loader.paths.size(); ++index) {
        watch->files.emplace_back(*loader.files[index], loader.paths[index]);
    }
    return watched.add(model, watch);
}

std::string file_change(const llama_model & model) {
    const auto watch = watched.find(model);
    if (!watch) {
        return "";
    }
    std::lock_guard lock(watch->mutex);
    for (const WatchedFile & file : watch->files) {
        watch->change = watch->change.empty() ? file.change() : watch->change;
    }
    return watch->change;
}

void require_same_files(const llama_model & model) {
    if (const auto watch = watched.find(model)) {
        for (const WatchedFile & file : watch->files) {
            file.require_at_its_path();
        }
    }
}

#endif

bool files_have_changed(const llama_model & model) {
    const std::string change = file_change(model);
    if (!change.empty()) {
        LLAMA_LOG_ERROR("%s\n", change.c_str());
    }
    return !change.empty();
}

} // namespace lh
