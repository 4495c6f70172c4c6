// A reply comes back in the next request as its template renders it, which is often not in the tokens that the model wrote.
// With the model's own tokens put back, the prompt goes on from what the context has read.
#pragma once

#include "llamahybrid.h"
#include "prompt_cache/piece.hpp"

namespace lh {

// Where a reply's piece begins: a little before the reply, as the prompt's last tokens may merge with its first.
int reply_anchor(const llama_vocab * vocab, const Token * prompt, int n_prompt);

// Puts in those of `replies`, which follow the text before `start`, that the prompt has in other tokens.
// Without a `parser`, their text must be the same to the byte.
void respell(const llama_vocab * vocab, Tokens & prompt, int start, std::vector<const Piece *> replies, const lh_reply_parser * parser);

} // namespace lh
