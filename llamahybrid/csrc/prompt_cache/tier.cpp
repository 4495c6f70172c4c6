#include "prompt_cache/tier.hpp"

namespace lh {

namespace {

constexpr size_t MAX_SIBLINGS = 512; // finding and evicting compare each with each

bool covers(const Piece & piece, const Piece & other) {
    if (piece.kind != other.kind || (other.has_payload && !piece.has_payload)) {
        return false;
    }
    return piece.kind == Piece::KV ? other.is_start_of(piece) : piece.key == other.key;
}

// A reply's last token was never decoded.
bool has_its_kv(const Piece & reply, const Siblings & siblings) {
    return std::any_of(siblings.begin(), siblings.end(), [&](const Piece & piece) {
        return piece.kind == Piece::KV && piece.n_shared(reply) >= std::min(BLOCK, int(reply.tokens.size()) - 1);
    });
}

} // namespace

Siblings * Tier::after(const Key & parent, int start) {
    const auto found = tree_.find({ start, parent });
    return found == tree_.end() ? nullptr : &found->second;
}

Piece * Tier::covering(const Piece & piece) {
    Siblings * siblings = after(piece.parent, piece.start);
    if (!siblings) {
        return nullptr;
    }
    const auto found = std::find_if(siblings->begin(), siblings->end(), [&](const Piece & each) { return covers(each, piece); });
    return found == siblings->end() ? nullptr : &*found;
}

bool Tier::add(Piece piece, double now) {
    piece.last_used = now;
    Piece description = piece;
    description.payload = nullptr; // or it would count as being read
    insert(std::move(piece));
    trim(now);
    if (size_ > budget_) {
        remove(description);
    }
    return covering(description) != nullptr;
}

void Tier::insert(Piece piece) {
    if (Piece * existing = covering(piece)) {
        existing->last_used = std::max(existing->last_used, piece.last_used);
        return;
    }
    Siblings & siblings = tree_[{ piece.start, piece.parent }];
    remove_if(siblings, [&](const Piece & each) { return covers(piece, each); }, on_removal_);
    size_ += piece.size();
    const auto order = [](const Piece & a, const Piece & b) { return std::pair(a.end(), a.kind) < std::pair(b.end(), b.kind); };
    const auto place = std::upper_bound(siblings.begin(), siblings.end(), piece, order);
    siblings.insert(place, std::move(piece));
    if (siblings.size() > MAX_SIBLINGS) {
        remove(*std::min_element(siblings.begin(), siblings.end(), [](const Piece & a, const Piece & b) { return a.last_used < b.last_used; }));
    }
}

void Tier::trim(double now) {
    while (size_ > budget_) {
        const Piece * least = least_valuable(tree_, now);
        if (!least) {
            return;
        }
        remove(*least);
    }
}

void Tier::remove(Piece piece) {
    Siblings * siblings = after(piece.parent, piece.start);
    if (!siblings) {
        return;
    }
    remove_if(*siblings, [&](const Piece & each) { return each.kind == piece.kind && each.key == piece.key; }, on_removal_);
    remove_if(*siblings, [&](const Piece & each) { return each.kind == Piece::REPLY && !has_its_kv(each, *siblings); }, on_removal_);
    if (siblings->empty()) {
        tree_.erase({ piece.start, piece.parent });
    }
}

void Tier::forget_if(const std::function<bool(const Piece &)> & is_gone) {
    for (auto each = tree_.begin(); each != tree_.end();) {
        remove_if(each->second, is_gone, [](const Piece &) {});
        each = each->second.empty() ? tree_.erase(each) : std::next(each);
    }
}

void Tier::remove_if(Siblings & siblings, const std::function<bool(const Piece &)> & unwanted, const Visitor & removed) {
    for (auto each = siblings.begin(); each != siblings.end();) {
        if (unwanted(*each)) {
            size_ -= each->size();
            removed(*each);
            each = siblings.erase(each);
        } else {
            ++each;
        }
    }
}

} // namespace lh
