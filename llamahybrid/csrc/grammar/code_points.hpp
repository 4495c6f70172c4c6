#pragma once

#include "unicode.h"

#include <algorithm>
#include <string>
#include <vector>

namespace lh {

inline std::vector<uint32_t> code_points(const std::string & text) {
    std::vector<uint32_t> found;
    for (size_t at = 0; at < text.size();) {
        const auto parsed = common_parse_utf8_codepoint(text, at);
        found.push_back(parsed.codepoint);
        at += std::max<size_t>(parsed.bytes_consumed, 1);
    }
    return found;
}

} // namespace lh
