// Times the reads that a layer with two missing experts makes.
#include "base/failure.hpp"
#include "disk/disk_reader.hpp"
#include "llamahybrid.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <filesystem>
#include <random>
#include <stdexcept>

double lh_measure_disk(const char * path) {
    constexpr size_t MATRIX = 576 << 10;
    constexpr double SECONDS = 0.4;
    double gbps = 0;
    lh::logging_failure([&] {
        const lh::DirectFile file(path);
        const uint64_t file_size = std::filesystem::file_size(std::filesystem::u8path(path));
        const size_t size = size_t(std::min<uint64_t>(MATRIX, file_size));
        std::array<lh::Read, 6> reads;
        const lh::HugePages memory = lh::allocate_sectors(reads.size() * MATRIX);
        lh::DiskReader reader;
        std::mt19937_64 random(std::random_device{}()); // or a drive's own cache would have them the next time
        const auto start = std::chrono::steady_clock::now();
        for (double seconds = 0; seconds < SECONDS;) {
            for (size_t i = 0; i < reads.size(); ++i) {
                reads[i] = { &file, random() % (file_size - size + 1) / lh::SECTOR * lh::SECTOR, size, memory.get() + i * MATRIX };
                reader.post(reads[i], /* urgent */ true);
            }
            for (lh::Read & read : reads) {
                reader.wait(read);
            }
            seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
            gbps = double(reader.bytes_read()) / seconds / 1e9;
        }
        if (!reader.failure().empty()) {
            gbps = 0;
            throw std::runtime_error(reader.failure());
        }
    });
    return gbps;
}
