#include "prompt_cache/folder.hpp"

#include "base/log.hpp"
#include "llamahybrid.h"
#include "prompt_cache/piece_file.hpp"

#include <set>
#include <utility>

namespace lh {

namespace {

namespace fs = std::filesystem;

constexpr double ABANDONED_MINUTES = 10;           // an unfinished file of this age has lost its process
constexpr auto COARSEST_TICK = std::chrono::seconds(2); // of a file system's clock

double minutes(fs::file_time_type time = fs::file_time_type::clock::now()) {
    return std::chrono::duration<double, std::ratio<60>>(time.time_since_epoch()).count();
}

} // namespace

Folder::Folder(fs::path path, size_t budget) :
    path_(std::move(path)), pieces_(budget, [this](const Piece & piece) { remove_file(file_name(piece)); }) {
    refresh();
}

Folder::~Folder() {
    flush();
}

void Folder::refresh() {
    std::error_code error;
    const fs::file_time_type changed_at = fs::last_write_time(path_, error);
    if (!error && changed_at + COARSEST_TICK < listed_at_) {
        return;
    }
    listed_at_ = fs::file_time_type::clock::now();
    for (auto each = unwritten_.begin(); each != unwritten_.end();) {
        each = each->second.expired() ? unwritten_.erase(each) : std::next(each);
    }
    std::set<std::string> names;
    for (fs::directory_iterator file(path_, error); !error && file != fs::directory_iterator(); file.increment(error)) {
        std::error_code gone;
        if (is_piece_file(file->path())) {
            names.insert(file->path().filename().u8string());
        } else if (file->path().extension() == UNFINISHED_EXTENSION && minutes() - minutes(file->last_write_time(gone)) > ABANDONED_MINUTES) {
            fs::remove(file->path(), gone);
        }
    }
    pieces_.forget_if([&](const Piece & piece) {
        const std::string name = file_name(piece);
        return !names.erase(name) && !unwritten_.count(name);
    });
    for (const std::string & name : names) {
        const fs::path path = path_ / fs::u8path(name);
        std::optional<Piece> piece = read_header(path);
        if (piece && !pieces_.covering(*piece)) {
            piece->last_used = minutes(fs::last_write_time(path, error));
            pieces_.insert(std::move(*piece));
        } else {
            remove_file(name);
        }
    }
    pieces_.trim(minutes());
}

bool Folder::is_behind() {
    size_t size = 0;
    for (const auto & each : unwritten_) {
        const auto piece = each.second.lock();
        size += piece ? piece->size() : 0;
    }
    return size >= size_t(LH_UNWRITTEN_PROMPT_MIB) << 20;
}

bool Folder::save(Piece piece) {
    Piece description = piece;
    description.payload = nullptr;
    if (!pieces_.add(std::move(description), minutes())) {
        return false;
    }
    const auto waiting = std::make_shared<const Piece>(std::move(piece));
    unwritten_[file_name(*waiting)] = waiting;
    in_background([this, waiting] { write_piece(path_, *waiting); });
    return true;
}

std::shared_ptr<const Bytes> Folder::load(const Piece & piece) {
    const std::string name = file_name(piece);
    const auto waiting = unwritten_[name].lock();
    const auto payload = waiting ? waiting->payload : read_payload(path_ / name);
    if (!payload) {
        pieces_.remove(piece);
    }
    return payload;
}

void Folder::touch(const std::vector<Piece *> & used) {
    const fs::file_time_type now = fs::file_time_type::clock::now();
    std::vector<std::string> names;
    for (Piece * piece : used) {
        if (minutes(now) - piece->last_used > 1) {
            piece->last_used = minutes(now);
            names.push_back(file_name(*piece));
        }
    }
    if (!names.empty()) {
        in_background([this, now, names = std::move(names)] {
            for (const std::string & name : names) {
                std::error_code gone;
                fs::last_write_time(path_ / name, now, gone);
            }
        });
    }
}

void Folder::flush() {
    wait();
    refresh();
    wait();
}

void Folder::remove_file(const std::string & name) {
    in_background([path = path_ / fs::u8path(name)] {
        std::error_code gone;
        fs::remove(path, gone);
    });
}

void Folder::in_background(std::function<void()> job) {
    const std::lock_guard<std::mutex> lock(mutex_);
    jobs_.push_back(std::move(job));
    if (!is_working_) {
        worker_ = std::async(std::launch::async, &Folder::work, this);
        is_working_ = true;
    }
}

void Folder::work() {
    for (;;) {
        std::function<void()> job;
        {
            const std::lock_guard<std::mutex> lock(mutex_);
            if (jobs_.empty()) {
                is_working_ = false;
                return;
            }
            job = std::move(jobs_.front());
            jobs_.pop_front();
        }
        try {
            job();
        } catch (const std::exception & error) {
            if (!std::exchange(has_warned_, true)) {
                warn(std::string("a prompt could not be kept on disk, so it will be read again after a restart: ") + error.what());
            }
        }
    }
}

void Folder::wait() {
    if (worker_.valid()) {
        worker_.wait();
    }
}

} // namespace lh
