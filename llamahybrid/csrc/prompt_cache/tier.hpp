// The pieces in one place, RAM or a folder, within its budget.
#pragma once

#include "prompt_cache/eviction.hpp"

#include <functional>

namespace lh {

class Tier {
public:
    using Visitor = std::function<void(const Piece &)>;

    explicit Tier(size_t budget, Visitor on_removal = [](const Piece &) {}) : budget_(budget), on_removal_(std::move(on_removal)) {}

    // Null if no piece follows that text. Valid until the next change.
    Siblings * after(const Key & parent, int start);

    // The piece that makes this one needless, if there is one.
    Piece * covering(const Piece & piece);

    // Evicts to make room. False if this piece was the one to go.
    bool add(Piece piece, double now);
    // Without evicting.
    void insert(Piece piece);
    void trim(double now);

    void remove(Piece piece);
    // These are gone already, so `on_removal` does not hear of them.
    void forget_if(const std::function<bool(const Piece &)> & is_gone);

    size_t size() const { return size_; }
    size_t budget() const { return budget_; }

private:
    void remove_if(Siblings & siblings, const std::function<bool(const Piece &)> & unwanted, const Visitor & removed);

    size_t budget_, size_ = 0;
    Visitor on_removal_;
    PieceTree tree_;
};

} // namespace lh
