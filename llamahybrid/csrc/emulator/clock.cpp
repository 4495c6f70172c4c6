#include "emulator/clock.hpp"

#include <algorithm>
#include <cmath>

namespace lh::emulator {

namespace {

std::string nanoseconds(double seconds) {
    return std::to_string(std::llround(seconds * GIGA));
}

} // namespace

double CopyEngine::book(double ready, double duration, double ram_bytes) {
    double start = ready;
    for (const Booking & other : bookings_) {
        if (other.ready <= ready) {
            start = std::max(start, other.end);
        }
    }
    bookings_.push_back({ ready, start, start + duration, ram_bytes });
    return start;
}

double CopyEngine::ram_bytes_between(double start, double end) const {
    double bytes = 0;
    for (const Booking & copy : bookings_) {
        const double overlap = std::min(end, copy.end) - std::max(start, copy.start);
        if (overlap > 0) {
            bytes += copy.ram_bytes * overlap / (copy.end - copy.start);
        }
    }
    return bytes;
}

void CopyEngine::forget_before(double time) {
    while (!bookings_.empty() && bookings_.front().end < time) {
        bookings_.pop_front();
    }
}

void Timeline::add(const char * lane, const std::string & label, double start, double end, size_t bytes, size_t n_kernels) {
    if (!enabled_) {
        return;
    }
    std::string plain = label;
    std::replace_if(plain.begin(), plain.end(), [](char c) { return c < ' ' || c > '~' || c == '"' || c == '\\'; }, '?');
    entries_ += std::string(entries_.empty() ? "" : ",") + "{\"lane\":\"" + lane + "\",\"label\":\"" + plain +
                "\",\"start_ns\":" + nanoseconds(start) + ",\"end_ns\":" + nanoseconds(end) + ",\"bytes\":" + std::to_string(bytes) +
                ",\"kernels\":" + std::to_string(n_kernels) + "}";
}

const char * Timeline::take_json() {
    taken_ = "[" + entries_ + "]";
    entries_.clear();
    return taken_.c_str();
}

} // namespace lh::emulator
