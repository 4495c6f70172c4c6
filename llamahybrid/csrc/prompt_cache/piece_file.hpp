// A piece as a file. docs/formats.md describes it.
#pragma once

#include "prompt_cache/piece.hpp"

#include <filesystem>
#include <optional>
#include <string>

namespace lh {

constexpr const char * UNFINISHED_EXTENSION = ".part";

std::string file_name(const Piece & piece);
bool is_piece_file(const std::filesystem::path & path);

// Whole or not at all, and only for this user. It throws on failure.
void write_piece(const std::filesystem::path & folder, const Piece & piece);

// Both give nothing if the file is missing or damaged.
std::optional<Piece> read_header(const std::filesystem::path & path);
std::shared_ptr<const Bytes> read_payload(const std::filesystem::path & path);

} // namespace lh
