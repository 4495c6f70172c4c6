// Sorts llama.cpp's log in C++, as a Python callback would swallow a Ctrl+C that arrived inside it.
#include "base/log.hpp"

#include "llamahybrid.h"

#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

namespace {

constexpr size_t MAX_KEPT = 64 * 1024;

std::atomic<ggml_log_callback> sink;
std::atomic<bool> verbose;
thread_local std::vector<std::string> captured; // captures nest
thread_local std::string handed_out;

struct Warnings {
    std::mutex mutex;
    std::string text;
};

// Never destroyed: a profile that cannot be saved at exit logs late.
Warnings & warnings() {
    static auto * kept = new Warnings;
    return *kept;
}

void sort_line(ggml_log_level level, const char * text, void *) {
    const bool error = level == GGML_LOG_LEVEL_ERROR;
    if (level == GGML_LOG_LEVEL_WARN && std::strncmp(text, lh::LOG_PREFIX, std::strlen(lh::LOG_PREFIX)) == 0) {
        std::lock_guard lock(warnings().mutex);
        warnings().text += warnings().text.size() < MAX_KEPT ? text : "";
        return;
    }
    if (error && !captured.empty() && captured.back().size() < MAX_KEPT) {
        captured.back() += text;
    }
    if (const ggml_log_callback forward = sink; forward && (verbose || (error && captured.empty()))) {
        forward(level, text, nullptr);
    }
}

} // namespace

void lh_route_log(void * callback, bool everything) {
    verbose = everything;
    if (!sink.exchange(reinterpret_cast<ggml_log_callback>(callback)) || !callback) {
        llama_log_set(sort_line, nullptr);
    }
}

void lh_capture_errors(void) {
    captured.emplace_back();
}

const char * lh_take_errors(void) {
    handed_out = std::move(captured.back());
    captured.pop_back();
    return handed_out.c_str();
}

const char * lh_take_warnings(void) {
    std::lock_guard lock(warnings().mutex);
    handed_out = std::exchange(warnings().text, {});
    return handed_out.c_str();
}
