// A file that many threads read at once, with direct I/O.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace lh {

constexpr size_t SECTOR = 4096; // a direct read's offset, size and address are multiples of this

class DirectFile {
public:
    explicit DirectFile(std::string utf8_path);
    DirectFile(const DirectFile &) = delete;
    ~DirectFile();

    // Reads whole sectors, until it has `size` bytes. Throws, naming the file and the cause.
    void read(uint64_t offset, size_t size, char * to) const;

private:
    size_t read_some(uint64_t offset, size_t size, char * to) const;
    [[noreturn]] void fail(const std::string & cause) const;

    std::string path_;
    intptr_t handle_;
};

} // namespace lh
