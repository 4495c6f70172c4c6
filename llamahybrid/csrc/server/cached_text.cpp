#include "server/cached_text.hpp"

#include "hash/hash.h"

#include <cstring>

namespace lh {
namespace {

constexpr int LEAST_IMAGE_POSITIONS = 3; // each carries 31 bits of the hash

bool add_image(llama_tokens & text, const mtmd_input_chunk * image) {
    const char * id = mtmd_input_chunk_get_id(image);
    const int n_positions = mtmd_input_chunk_get_n_pos(image);
    if (!id || !*id || n_positions < LEAST_IMAGE_POSITIONS) {
        return false;
    }
    const std::string name = string_format("%s %zu %d", id, mtmd_input_chunk_get_n_tokens(image), n_positions);
    std::array<uint32_t, 8> words;
    std::memcpy(words.data(), hash_sha256(name.data(), name.size()).data(), sizeof words);
    for (int position = 0; position < n_positions; ++position) {
        text.push_back(-1 - llama_token(words[position % words.size()] >> 1));
    }
    return true;
}

} // namespace

llama_tokens text_of(const server_tokens & prompt, size_t n_tokens) {
    n_tokens = std::min(n_tokens, prompt.size());
    llama_tokens text;
    text.reserve(n_tokens);
    for (size_t index = 0; index < n_tokens;) {
        if (prompt[index] != LLAMA_TOKEN_NULL) {
            text.push_back(prompt[index++]);
            continue;
        }
        const mtmd_input_chunk * image = prompt.find_chunk(index).get();
        index += mtmd_input_chunk_get_n_tokens(image);
        if (index > n_tokens || !add_image(text, image)) {
            break;
        }
    }
    return text;
}

size_t n_tokens_before(const server_tokens & prompt, int position) {
    return position > 0 ? prompt.size_up_to_pos(position) : 0;
}

void append_text(server_tokens & prompt, const llama_tokens & text, const server_tokens & original, bool with_pixels) {
    size_t in_original = 0;
    for (size_t position = 0; position < text.size();) {
        if (text[position] >= 0) {
            prompt.push_back(text[position++]);
            continue;
        }
        while (original[in_original] != LLAMA_TOKEN_NULL) {
            ++in_original;
        }
        const mtmd_input_chunk * image = original.find_chunk(in_original).get();
        if (with_pixels) {
            prompt.push_back(image);
        } else {
            prompt.push_back_placeholder(image);
        }
        in_original += mtmd_input_chunk_get_n_tokens(image);
        position += size_t(mtmd_input_chunk_get_n_pos(image));
    }
}

} // namespace lh
