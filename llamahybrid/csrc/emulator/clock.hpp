// Virtual time, in seconds: the copy engines, and a record of what ran when.
#pragma once

#include "emulator/machine.hpp"

#include <deque>
#include <vector>

namespace lh::emulator {

// Copies, one at a time, in the order they become ready. Streams run
// out of virtual order, so it keeps recent bookings and not just the time it is free.
class CopyEngine {
public:
    // Returns when the copy starts. `ram_bytes` is the traffic it causes in host memory.
    double book(double ready, double duration, double ram_bytes);
    double ram_bytes_between(double start, double end) const;
    void forget_before(double time);

private:
    struct Booking {
        double ready, start, end, ram_bytes;
    };
    std::deque<Booking> bookings_;
};

class Timeline {
public:
    explicit Timeline(bool enabled) : enabled_(enabled) {}

    void add(const char * lane, const std::string & label, double start, double end, size_t bytes = 0, size_t n_kernels = 0);

    // A JSON array of what was added since the last call.
    const char * take_json();

private:
    bool enabled_;
    std::string entries_;
    std::string taken_;
};

} // namespace lh::emulator
