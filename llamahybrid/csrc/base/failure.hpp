#pragma once

#include "ggml-impl.h"

#include <exception>

namespace lh {

// No exception may cross the C API.
template <typename Work> bool logging_failure(Work work) {
    try {
        work();
        return true;
    } catch (const std::exception & error) {
        GGML_LOG_ERROR("%s\n", error.what());
        return false;
    }
}

} // namespace lh
