#include "disk/direct_file.hpp"

#include "base/log.hpp"

#include <filesystem>
#include <stdexcept>
#include <system_error>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <fcntl.h>
#include <unistd.h>
#endif

namespace lh {

void DirectFile::read(uint64_t offset, size_t size, char * to) const {
    for (size_t done = 0; done < size;) {
        const size_t n_read = read_some(offset + done, GGML_PAD(size, SECTOR) - done, to + done);
        done += n_read;
        if (done < size && (n_read == 0 || n_read % SECTOR)) {
            fail("it has become shorter");
        }
    }
}

void DirectFile::fail(const std::string & cause) const {
    throw std::runtime_error("cannot read experts from " + path_ + ": " + cause);
}

#ifdef _WIN32

// Without FILE_FLAG_OVERLAPPED, Windows lets one thread at a time use a handle. Without FILE_SHARE_WRITE, it lets no program change the file.
DirectFile::DirectFile(std::string utf8_path) : path_(std::move(utf8_path)) {
    handle_ = intptr_t(CreateFileW(std::filesystem::u8path(path_).c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE,
                                   nullptr, OPEN_EXISTING, FILE_FLAG_NO_BUFFERING | FILE_FLAG_OVERLAPPED, nullptr));
    if (HANDLE(handle_) == INVALID_HANDLE_VALUE) {
        fail(std::system_category().message(int(GetLastError())));
    }
}

DirectFile::~DirectFile() {
    CloseHandle(HANDLE(handle_));
}

size_t DirectFile::read_some(uint64_t offset, size_t size, char * to) const {
    OVERLAPPED at = {};
    at.Offset = DWORD(offset);
    at.OffsetHigh = DWORD(offset >> 32);
    at.hEvent = CreateEventW(nullptr, TRUE, FALSE, nullptr);
    DWORD n_read = 0;
    const bool started = at.hEvent && (ReadFile(HANDLE(handle_), to, DWORD(size), nullptr, &at) || GetLastError() == ERROR_IO_PENDING);
    const DWORD error = started && GetOverlappedResult(HANDLE(handle_), &at, &n_read, TRUE) ? ERROR_SUCCESS : GetLastError();
    CloseHandle(at.hEvent);
    if (error != ERROR_SUCCESS && error != ERROR_HANDLE_EOF) {
        fail(std::system_category().message(int(error)));
    }
    return n_read;
}

#else

DirectFile::DirectFile(std::string utf8_path) : path_(std::move(utf8_path)), handle_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (handle_ < 0) {
        fail(std::generic_category().message(errno));
    }
#ifdef __APPLE__
    const int refused = fcntl(int(handle_), F_NOCACHE, 1);
#else
    const int refused = fcntl(int(handle_), F_SETFL, O_DIRECT);
#endif
    if (refused) {
        warn("the file system of " + path_ + " has no direct reads, so experts pass through its page cache, which is slower");
    }
}

DirectFile::~DirectFile() {
    close(int(handle_));
}

size_t DirectFile::read_some(uint64_t offset, size_t size, char * to) const {
    ssize_t n_read;
    while ((n_read = pread(int(handle_), to, size, off_t(offset))) < 0) {
        if (errno != EINTR) {
            fail(std::generic_category().message(errno));
        }
    }
    return size_t(n_read);
}

#endif

} // namespace lh
