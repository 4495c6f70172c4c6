// What the prompt cache keeps. A text is cut into blocks, and a block is named by a hash of all the text up to its end,
// so conversations that begin alike share their first pieces.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace lh {

constexpr int BLOCK = 256;    // tokens
constexpr int LEAST_GAIN = 8; // reading fewer tokens again takes less time than copying a state

using Token = int32_t; // a negative one stands for a position of an image
using Tokens = std::vector<Token>;
using Key = std::array<uint8_t, 16>;
using Bytes = std::vector<uint8_t>;

struct Piece {
    enum Kind : uint8_t {
        CHECKPOINT, // what cannot be rewound, after these tokens: recurrent state, or a sliding window
        KV,         // these tokens' keys and values
        REPLY,      // the tokens in which the model wrote a reply, which may run past the block
    };

    Kind kind = KV;
    Key parent = {}, key = {}; // of the text before its block, and with its tokens
    int start = 0;             // its block's
    Tokens tokens;             // from there on
    int n_prompt = 0;          // of a reply's tokens
    bool stands_alone = false; // KV that needs no checkpoint, or a checkpoint that needs no KV
    int n_uses = 0;            // how many prompts have gone on from a checkpoint, or are expected to
    double last_used = 0;
    bool was_offered_to_disk = false; // a full disk would otherwise evict it and write it again at every turn

    // A KV piece without a payload only records the text: its keys and values are still in the context.
    bool has_payload = false;
    size_t payload_size = 0;
    std::shared_ptr<const Bytes> payload; // null on disk

    int end() const { return start + int(tokens.size()); }
    size_t size() const { return sizeof(Piece) + tokens.size() * sizeof(Token) + payload_size; }

    int n_shared(const Token * text, size_t n_tokens) const {
        return int(std::mismatch(tokens.begin(), tokens.end(), text, text + n_tokens).first - tokens.begin());
    }
    int n_shared(const Piece & other) const { return n_shared(other.tokens.data(), other.tokens.size()); }
    bool is_start_of(const Piece & other) const { return n_shared(other) == int(tokens.size()); }

    void fill(Bytes bytes) {
        has_payload = true;
        payload_size = bytes.size();
        payload = std::make_shared<const Bytes>(std::move(bytes));
    }
};

Key key_after(const Key & parent, const void * data, size_t size);

Piece new_piece(Piece::Kind kind, const Key & parent, int start, const Token * first, const Token * last);

// The last place up to `position` where a text can be cut: not inside an image.
inline int text_boundary(const Token * tokens, int position) {
    while (position > 0 && tokens[position - 1] < 0) {
        --position;
    }
    return position;
}

} // namespace lh
