#pragma once

// A prompt of the server's, as the prompt cache names it: one token for each position.

#include "server-common.h"

namespace lh {

// Each position of an image gets a negative token from that image's SHA-256. The text ends before an image that they could not tell
// from another. It has only what lies wholly within the first `n_tokens` of the prompt, which counts an image's cells.
llama_tokens text_of(const server_tokens & prompt, size_t n_tokens);

// How many of the prompt's tokens lie before a position of its text.
size_t n_tokens_before(const server_tokens & prompt, int position);

// Turns a text back into a prompt. Its images are those of `original`, in their order.
void append_text(server_tokens & prompt, const llama_tokens & text, const server_tokens & original, bool with_pixels);

} // namespace lh
