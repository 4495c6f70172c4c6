#include "prompt_cache/eviction.hpp"

#include <climits>
#include <cmath>
#include <set>

namespace lh {

namespace {

constexpr double EDIT_CHANCE = 0.25; // that a prompt parts from the last turn, against going on after it
constexpr double TURNS_AHEAD = 16;   // without the end of the running conversation, each of them would read its tokens again

struct Checkpoint {
    const Piece * piece;
    int before;      // the index of the checkpoint before it in its text, or -1
    size_t kv_bytes; // of the blocks before it
    int next = INT_MAX, farthest = 0; // positions of the checkpoints after it
};

// What leads to a block's children.
struct Trail {
    const Piece * block = nullptr;
    int checkpoint = -1;
    size_t kv_bytes = 0;
};

// Of the siblings that have a checkpoint's tokens, only one must stay for it.
const Piece * kv_for(const Piece & checkpoint, const Siblings & siblings) {
    const Piece * best = nullptr;
    for (const Piece & piece : siblings) {
        if (piece.kind == Piece::KV && checkpoint.is_start_of(piece) &&
            (!best || std::pair(piece.has_payload, piece.last_used) > std::pair(best->has_payload, best->last_used))) {
            best = &piece;
        }
    }
    return best;
}

// The end of a conversation is nearly sure to be used, and so is a place that several have gone on from.
// Otherwise the chance falls with the distance from the end, which leaves checkpoints ever farther apart.
double tokens_per_byte(const Checkpoint & checkpoint, const Checkpoint * before, double age) {
    const Piece & piece = *checkpoint.piece;
    const double n_saved = piece.end() - (before ? before->piece->end() : 0);
    if (checkpoint.next == INT_MAX) { // the keys and values since the checkpoint before would go with it
        return (age < 2 ? TURNS_AHEAD : 1) * n_saved / double(piece.size() + checkpoint.kv_bytes - (before ? before->kv_bytes : 0));
    }
    const double edited = EDIT_CHANCE * (checkpoint.next - piece.end()) / (checkpoint.farthest - piece.end());
    return std::max(edited, 1 - 1.0 / std::max(1, piece.n_uses)) * n_saved / double(piece.size());
}

// Keys and values that wait for a checkpoint are of use only while their prompt is being read.
double tokens_per_byte(const Piece & block, double age) {
    const double chance = block.stands_alone && block.has_payload ? 1 : EDIT_CHANCE / (age * age);
    return chance * double(block.tokens.size()) / double(block.size());
}

} // namespace

const Piece * least_valuable(const PieceTree & tree, double now) {
    std::map<Key, Trail> trails;
    std::vector<Checkpoint> checkpoints;
    std::vector<const Piece *> blocks;
    std::set<const Piece *> needed;
    for (const auto & [place, siblings] : tree) {
        const Trail trail = trails[place.second];
        const size_t first = checkpoints.size();
        needed.insert(trail.block);
        for (const Piece & piece : siblings) {
            int before = trail.checkpoint;
            for (size_t index = first; index < checkpoints.size(); ++index) {
                before = checkpoints[index].piece->is_start_of(piece) ? int(index) : before;
            }
            if (piece.kind == Piece::CHECKPOINT) {
                checkpoints.push_back({ &piece, before, trail.kv_bytes });
                needed.insert(kv_for(piece, siblings));
            } else if (piece.kind == Piece::KV) {
                blocks.push_back(&piece);
                trails[piece.key] = { &piece, before, trail.kv_bytes + piece.size() };
            }
        }
    }

    const Piece * least = nullptr;
    double least_value = INFINITY;
    const auto age = [&](const Piece & piece) { return 1 + std::max(0.0, now - piece.last_used); };
    const auto consider = [&](const Piece & piece, double value) {
        if (value / age(piece) < least_value && piece.payload.use_count() <= 1) {
            least = &piece;
            least_value = value / age(piece);
        }
    };
    for (auto each = checkpoints.rbegin(); each != checkpoints.rend(); ++each) {
        Checkpoint * before = each->before < 0 ? nullptr : &checkpoints[each->before];
        if (before) {
            before->next = std::min(before->next, each->piece->end());
            before->farthest = std::max({ before->farthest, each->farthest, each->piece->end() });
        }
        consider(*each->piece, tokens_per_byte(*each, before, age(*each->piece)));
    }
    for (const Piece * block : blocks) {
        if (!needed.count(block)) {
            consider(*block, tokens_per_byte(*block, age(*block)));
        }
    }
    return least;
}

} // namespace lh
