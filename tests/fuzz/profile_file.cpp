// libFuzzer's entry to the engine's profile reader; scripts/fuzz builds it.
#include "cache/profile_file.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>

extern "C" FILE * ggml_fopen(const char * name, const char * mode) {
    return std::fopen(name, mode);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t * data, size_t size) {
    const char * path = "fuzzed.moeprof";
    std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char *>(data), std::streamsize(size));
    try {
        const std::vector<float> scores = lh::read_profile(path, { 4, 16 }).value();
        if (size != 16 + 4 * scores.size() || !std::all_of(scores.begin(), scores.end(), [](float x) { return std::isfinite(x) && x >= 0; })) {
            std::abort();
        }
    } catch (const std::runtime_error &) {
    }
    return 0;
}
