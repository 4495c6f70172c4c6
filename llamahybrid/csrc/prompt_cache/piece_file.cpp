#include "prompt_cache/piece_file.hpp"

#include "base/private_file.hpp"

#define XXH_INLINE_ALL
#include "hash/xxhash/xxhash.h"

#include <fstream>
#include <random>

namespace lh {

namespace {

namespace fs = std::filesystem;

constexpr std::array<char, 4> MAGIC = { 'L', 'H', 'P', 'C' };
constexpr uint32_t VERSION = 1;
constexpr const char * EXTENSIONS[] = { ".checkpoint", ".kv", ".reply" }; // by kind
constexpr uint32_t LONGEST_TEXT = 1 << 24;

struct Header {
    std::array<char, 4> magic;
    uint32_t version;
    uint8_t kind, stands_alone;
    uint16_t n_uses;
    uint32_t start, n_tokens, n_prompt;
    Key parent;
    uint64_t payload_size, payload_hash;
    uint64_t header_hash; // of all the fields above
};
static_assert(sizeof(Header) == 64, "it is written as it is");

uint64_t hash_of(const Header & header) {
    return XXH3_64bits(&header, sizeof header - sizeof header.header_hash);
}

template <typename Item> bool read(std::ifstream & file, Item * items, size_t count) {
    return bool(file.read(reinterpret_cast<char *>(items), std::streamsize(count * sizeof(Item))));
}

template <typename Item> void write(std::ofstream & file, const Item * items, size_t count) {
    file.write(reinterpret_cast<const char *>(items), std::streamsize(count * sizeof(Item)));
}

// Leaves `file` at the payload.
std::optional<Piece> read_start(const fs::path & path, std::ifstream & file, Header & header) {
    std::error_code missing;
    const uintmax_t size = fs::file_size(path, missing);
    if (missing || !read(file, &header, 1) || header.magic != MAGIC || header.version != VERSION || header.header_hash != hash_of(header) ||
        header.kind > Piece::REPLY || header.start > LONGEST_TEXT || header.n_tokens > (header.kind == Piece::REPLY ? LONGEST_TEXT : uint32_t(BLOCK)) ||
        header.n_prompt >= header.n_tokens || header.payload_size > size || size - header.payload_size != sizeof header + header.n_tokens * sizeof(Token)) {
        return std::nullopt;
    }
    Tokens tokens(header.n_tokens);
    if (!read(file, tokens.data(), tokens.size())) {
        return std::nullopt;
    }
    Piece piece = new_piece(Piece::Kind(header.kind), header.parent, int(header.start), tokens.data(), tokens.data() + tokens.size());
    piece.n_prompt = int(header.n_prompt);
    piece.stands_alone = header.stands_alone != 0;
    piece.n_uses = header.n_uses;
    piece.has_payload = true;
    piece.payload_size = size_t(header.payload_size);
    return file_name(piece) == path.filename().u8string() ? std::optional(std::move(piece)) : std::nullopt;
}

} // namespace

std::string file_name(const Piece & piece) {
    std::string name;
    for (const uint8_t byte : piece.key) {
        name += { "0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15] };
    }
    return name + EXTENSIONS[piece.kind];
}

bool is_piece_file(const fs::path & path) {
    return std::count(std::begin(EXTENSIONS), std::end(EXTENSIONS), path.extension().u8string()) > 0;
}

// It is not synced: after a power cut the hashes show what was lost.
void write_piece(const fs::path & folder, const Piece & piece) {
    const Bytes & payload = *piece.payload;
    Header header = { MAGIC, VERSION, piece.kind, uint8_t(piece.stands_alone), uint16_t(std::min(piece.n_uses, 0xffff)), uint32_t(piece.start),
                      uint32_t(piece.tokens.size()), uint32_t(piece.n_prompt), piece.parent, payload.size(), XXH3_64bits(payload.data(), payload.size()), 0 };
    header.header_hash = hash_of(header);
    const fs::path unfinished = folder / (file_name(piece) + "." + std::to_string(std::random_device()()) + UNFINISHED_EXTENSION);
    create_private_file(unfinished);
    try {
        std::ofstream file(unfinished, std::ios::binary);
        write(file, &header, 1);
        write(file, piece.tokens.data(), piece.tokens.size());
        write(file, payload.data(), payload.size());
        file.close();
        if (!file) {
            throw std::system_error(errno, std::generic_category(), "cannot write to " + folder.u8string());
        }
        fs::rename(unfinished, folder / file_name(piece));
    } catch (const std::exception &) {
        std::error_code ignored;
        fs::remove(unfinished, ignored);
        throw;
    }
}

std::optional<Piece> read_header(const fs::path & path) {
    std::ifstream file(path, std::ios::binary);
    Header header;
    return read_start(path, file, header);
}

std::shared_ptr<const Bytes> read_payload(const fs::path & path) {
    std::ifstream file(path, std::ios::binary);
    Header header;
    if (!read_start(path, file, header)) {
        return nullptr;
    }
    auto payload = std::make_shared<Bytes>(size_t(header.payload_size));
    const bool is_whole = read(file, payload->data(), payload->size()) && XXH3_64bits(payload->data(), payload->size()) == header.payload_hash;
    return is_whole ? payload : nullptr;
}

} // namespace lh
