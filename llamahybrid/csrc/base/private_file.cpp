#include "base/private_file.hpp"

#include <system_error>

#ifdef _WIN32
#include <windows.h>
// after windows.h
#include <sddl.h>
#else
#include <cerrno>
#include <fcntl.h>
#include <unistd.h>
#endif

namespace lh {

void create_private_file(const std::filesystem::path & path) {
    std::filesystem::remove(path);
#ifdef _WIN32
    SECURITY_ATTRIBUTES security = { sizeof(SECURITY_ATTRIBUTES), nullptr, FALSE };
    // All access for the file's owner, and none inherited from the folder.
    const bool described = ConvertStringSecurityDescriptorToSecurityDescriptorW(L"D:P(A;;FA;;;OW)", SDDL_REVISION_1, &security.lpSecurityDescriptor, nullptr);
    const HANDLE file = described ? CreateFileW(path.c_str(), GENERIC_WRITE, 0, &security, CREATE_NEW, FILE_ATTRIBUTE_NORMAL, nullptr) : INVALID_HANDLE_VALUE;
    const int error = file == INVALID_HANDLE_VALUE ? int(GetLastError()) : 0;
    LocalFree(security.lpSecurityDescriptor);
    if (!error) {
        CloseHandle(file);
    }
#else
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    const int error = file < 0 ? errno : 0;
    if (!error) {
        close(file);
    }
#endif
    if (error) {
        throw std::system_error(error, std::system_category(), "cannot create " + path.u8string());
    }
}

} // namespace lh
