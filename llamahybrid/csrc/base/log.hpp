#pragma once

#include "llama-impl.h"

#include <string>

namespace lh {

// The Python layer turns lines with this prefix into warnings.
constexpr const char * LOG_PREFIX = "hybrid cache: ";

inline void warn(const std::string & message) {
    LLAMA_LOG_WARN("%s%s\n", LOG_PREFIX, message.c_str());
}

} // namespace lh
