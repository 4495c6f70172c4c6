// The .moeprof format; see docs/formats.md.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace lh {

struct ProfileShape {
    int n_layer;
    int n_expert;
};

// Nothing if the file does not exist. Throws, naming the mismatch, unless it is a whole profile of this shape.
std::optional<std::vector<float>> read_profile(const std::filesystem::path & path, ProfileShape shape);

// Replaces the file atomically. Throws, leaving the old one, if that fails or read_profile() would refuse it.
void write_profile(const std::filesystem::path & path, ProfileShape shape, const std::vector<float> & scores);

} // namespace lh
