// Which piece to give up: the one that is expected to save the fewest tokens for its size.
#pragma once

#include "prompt_cache/piece.hpp"

#include <map>

namespace lh {

// The pieces that follow one text, shortest first, by the start of their block and that text's key.
using Siblings = std::vector<Piece>;
using PieceTree = std::map<std::pair<int, Key>, Siblings>;

// Null if every piece is being read or written, or is needed by one that is.
const Piece * least_valuable(const PieceTree & tree, double now);

} // namespace lh
