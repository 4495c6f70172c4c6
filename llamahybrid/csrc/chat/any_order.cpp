#include "chat/any_order.hpp"

#include "common.h"
#include "trie.h"

#include <algorithm>
#include <numeric>

namespace lh {
namespace {

// A grammar has no memory, so it takes a rule for each subset of the members that it keeps track of.
constexpr size_t MAX_TRACKED_REQUIRED = 8, MAX_TRACKED = 6;
constexpr size_t MAX_COUNTED = 100;
constexpr const char * NOTHING = "\"\"";

using Pieces = std::vector<std::string>;

Pieces joined(Pieces first, const Pieces & second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

// Which of the tracked members are written: a set of bits or, if they are too many for any order, a count. The required ones come first.
class Progress {
  public:
    Progress(size_t n_tracked, size_t n_required) : n_tracked_(n_tracked), n_required_(n_required), in_order_(n_tracked > MAX_TRACKED_REQUIRED) {}

    size_t last() const { return in_order_ ? n_tracked_ : bit(n_tracked_) - 1; }
    size_t after(size_t state, size_t member) const { return in_order_ ? state + 1 : state | bit(member); }
    bool is_complete(size_t state) const { return in_order_ ? state == last() : !(~state & (bit(n_required_) - 1)); }

    std::vector<size_t> candidates(size_t state) const {
        std::vector<size_t> members(in_order_ ? 1 : n_tracked_);
        std::iota(members.begin(), members.end(), in_order_ ? state : 0);
        return members;
    }

  private:
    static size_t bit(size_t place) { return size_t(1) << place; }

    size_t n_tracked_, n_required_;
    bool in_order_;
};

} // namespace

std::string any_order(const MemberList & list, const std::string & name, const RuleSink & add_rule) {
    const bool tracks_all = !list.may_repeat && list.required.size() + list.optional.size() <= MAX_TRACKED;
    const Pieces tracked = tracks_all ? joined(list.required, list.optional) : list.required;
    const Pieces untracked = joined(tracks_all ? Pieces() : list.optional, list.others.empty() ? Pieces() : Pieces{ list.others });

    // Once all tracked members are written. The count keeps a model from repeating itself for ever.
    const Pieces last_ones = list.may_repeat ? joined(untracked, tracked) : untracked;
    const std::string last_one = last_ones.empty() ? "" : add_rule(name + "-last", string_join(last_ones, " | "));
    const size_t n_more = untracked.size() + (list.may_repeat ? last_ones.size() : 0) - (tracked.empty() && !untracked.empty());
    const std::string count = !list.others.empty() || n_more > MAX_COUNTED ? "*" : "{0," + std::to_string(n_more) + "}";
    const std::string ending = last_ones.empty() || !(n_more || count == "*") ? NOTHING : "(" + list.separator + " " + last_one + ")" + count;
    if (tracked.empty()) {
        return last_ones.empty() ? NOTHING : "(" + last_one + " " + ending + ")?";
    }

    const Progress progress(tracked.size(), list.required.size());
    const auto next = [&](size_t state) { return name + "-next-" + std::to_string(state); };
    const auto rest = [&](size_t state) { return name + "-rest-" + std::to_string(state); };
    const std::string gap = add_rule(name + "-gap", list.separator + (list.early_end.empty() ? "" : " | " + list.early_end));
    const std::string any_untracked = untracked.empty() ? "" : add_rule(name + "-untracked", string_join(untracked, " | "));
    for (size_t state = 0; state < progress.last(); ++state) {
        Pieces options;
        for (const size_t member : progress.candidates(state)) {
            if (const size_t after = progress.after(state, member); after != state || list.may_repeat) {
                options.push_back(tracked[member] + " " + rest(after));
            }
        }
        if (!untracked.empty()) {
            options.push_back(any_untracked + " " + rest(state));
        }
        add_rule(next(state), string_join(options, " | "));
        add_rule(rest(state), progress.is_complete(state) ? list.separator + " " + next(state) + " | " + NOTHING : gap + " " + next(state));
    }
    add_rule(rest(progress.last()), ending);
    return next(0) + (progress.is_complete(0) ? "?" : "");
}

std::string other_name(const std::vector<std::string> & names, const std::vector<uint32_t> & forbidden, const std::string & name, const RuleSink & add_rule) {
    std::string excluded = "\\x00-\\x1F";
    for (const uint32_t letter : forbidden) {
        excluded += class_member(letter);
    }
    const common_trie trie(names);
    const auto rule = [&](size_t node) { return name + "-" + std::to_string(node); };
    for (size_t node = 0; node < trie.nodes.size(); ++node) {
        Pieces options;
        std::string taken;
        for (const auto & [symbol, child] : trie.nodes[node].children) {
            if (symbol.value >= ' ' && !std::count(forbidden.begin(), forbidden.end(), symbol.value)) {
                options.push_back("[" + class_member(symbol.value) + "] " + rule(child));
                taken += class_member(symbol.value);
            }
        }
        options.push_back("[^" + excluded + taken + "] [^" + excluded + "]*");
        if (node && trie.nodes[node].pattern < 0) {
            options.push_back(NOTHING);
        }
        add_rule(rule(node), string_join(options, " | "));
    }
    return rule(0);
}

std::string class_member(uint32_t code_point) {
    return string_format(code_point < 0x100 ? "\\x%02X" : "\\U%08X", code_point);
}

} // namespace lh
