#include "cache/profile_file.hpp"

#include "ggml.h"

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>

#ifdef _WIN32
#include <io.h>
#define fsync _commit
#else
#include <unistd.h>
#endif

namespace fs = std::filesystem;

namespace lh {

namespace {

constexpr uint32_t MAGIC = 0x50434d4c; // "LMCP"
constexpr uint32_t VERSION = 1;

struct Header {
    uint32_t magic, version, n_layer, n_expert;
};

struct FileCloser {
    void operator()(FILE * file) const { std::fclose(file); }
};
using File = std::unique_ptr<FILE, FileCloser>;

[[noreturn]] void fail_with_errno() {
    throw std::runtime_error(std::strerror(errno));
}

File open_file(const fs::path & path, const char * mode) {
    File file(ggml_fopen(path.u8string().c_str(), mode));
    if (!file) {
        fail_with_errno();
    }
    return file;
}

std::string describe(uint32_t n_layer, uint32_t n_expert) {
    return std::to_string(n_layer) + " layers of " + std::to_string(n_expert) + " experts";
}

void check_header(const Header & header, ProfileShape shape) {
    if (header.magic != MAGIC) {
        throw std::runtime_error("it is not an expert profile: it does not start with LMCP");
    }
    if (header.version != VERSION) {
        throw std::runtime_error("it has format version " + std::to_string(header.version) + ", not 1");
    }
    if (header.n_layer != uint32_t(shape.n_layer) || header.n_expert != uint32_t(shape.n_expert)) {
        throw std::runtime_error("it is for a model with " + describe(header.n_layer, header.n_expert) +
                                 ", and this one has " + describe(shape.n_layer, shape.n_expert));
    }
}

void write_new_file(const fs::path & path, const Header & header, const std::vector<float> & scores) {
    const File file = open_file(path, "wbx");
    const bool written = std::fwrite(&header, sizeof(header), 1, file.get()) == 1 &&
                         std::fwrite(scores.data(), sizeof(float), scores.size(), file.get()) == scores.size();
    if (!written || std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0) {
        fail_with_errno();
    }
}

} // namespace

std::optional<std::vector<float>> read_profile(const fs::path & path, ProfileShape shape) {
    if (!fs::exists(path)) {
        return std::nullopt;
    }
    if (!fs::is_regular_file(path)) {
        throw std::runtime_error("it is not a file");
    }
    const File file = open_file(path, "rb");
    Header header;
    if (std::fread(&header, sizeof(header), 1, file.get()) != 1) {
        throw std::runtime_error("it is shorter than a profile's 16-byte header");
    }
    check_header(header, shape);

    std::vector<float> scores(size_t(shape.n_layer) * shape.n_expert);
    if (std::fread(scores.data(), sizeof(float), scores.size(), file.get()) != scores.size() ||
        std::fgetc(file.get()) != EOF) {
        throw std::runtime_error("it has " + std::to_string(fs::file_size(path)) + " bytes, and its header calls for " +
                                 std::to_string(sizeof(header) + scores.size() * sizeof(float)));
    }
    for (float & score : scores) {
        score = std::isfinite(score) && score > 0 ? score : 0.0f;
    }
    return scores;
}

void write_profile(const fs::path & path, ProfileShape shape, const std::vector<float> & scores) {
    const bool replaces = read_profile(path, shape).has_value();
    const fs::path target = fs::weakly_canonical(path); // a symbolic link stays one
    fs::create_directories(target.parent_path());
    fs::path temporary = target;
    temporary += "." + std::to_string(std::random_device()()) + ".tmp";
    try {
        write_new_file(temporary, { MAGIC, VERSION, uint32_t(shape.n_layer), uint32_t(shape.n_expert) }, scores);
        if (replaces) {
            fs::permissions(temporary, fs::status(target).permissions());
        }
        fs::rename(temporary, target);
    } catch (...) {
        std::error_code ignored;
        fs::remove(temporary, ignored);
        throw;
    }
}

} // namespace lh
