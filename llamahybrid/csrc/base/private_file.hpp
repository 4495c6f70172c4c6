#pragma once

#include <filesystem>

namespace lh {

// Makes an empty file that only this user can read, in place of any of that name. Throws std::system_error.
void create_private_file(const std::filesystem::path & path);

} // namespace lh
