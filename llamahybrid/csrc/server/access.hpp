#pragma once

#include <string>

struct common_params;

namespace lh {

// False where llama.cpp's stricter rule holds: with `--cors-origins localhost`, and when the server runs tools itself.
bool admits_local_apps(const common_params & params);

// The body of a 403 if the request comes from a foreign web page; else empty.
std::string refusal_of_foreign_page(const common_params & params, const std::string & host, const std::string & origin, const std::string & local_address);

} // namespace lh
