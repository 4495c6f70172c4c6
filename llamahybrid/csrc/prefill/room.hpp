// One backend's memory for the scratch of a pass, and for what its tokens carry from layer to layer.
#pragma once

#include <algorithm>

namespace lh {

struct Room {
    double bytes, least_carried_bytes;

    bool holds(double scratch, double carried) const { return carried <= std::max(bytes - scratch, least_carried_bytes); }
};

} // namespace lh
