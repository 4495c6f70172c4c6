#include "prompt_cache/piece.hpp"

#include "hash/hash.h"

namespace lh {

// A collision would give a wrong answer, and users choose the text, so the hash is a cryptographic one.
Key key_after(const Key & parent, const void * data, size_t size) {
    Bytes joined(parent.size() + size);
    std::copy_n(static_cast<const uint8_t *>(data), size, std::copy(parent.begin(), parent.end(), joined.begin()));
    Key key;
    std::copy_n(hash_sha256(joined.data(), joined.size()).begin(), key.size(), key.begin());
    return key;
}

Piece new_piece(Piece::Kind kind, const Key & parent, int start, const Token * first, const Token * last) {
    Piece piece;
    piece.kind = kind;
    piece.parent = parent;
    piece.start = start;
    piece.tokens.assign(first, last);
    piece.key = key_after(parent, first, piece.tokens.size() * sizeof(Token));
    return piece;
}

} // namespace lh
