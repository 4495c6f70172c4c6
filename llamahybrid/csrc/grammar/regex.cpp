#include "grammar/regex.hpp"

#include "grammar/code_points.hpp"

#include <algorithm>

namespace lh {
namespace {

constexpr int MAX_DEPTH = 200;
constexpr size_t MAX_COMPARED = 16; // alternatives, each with each
constexpr size_t MAX_AUTOMATON_STEPS = Budget::MAX_STEPS / 2;
const CharRanges WRITABLE = { { 1, 0xD7FF }, { 0xE000, LAST_CHAR } }; // GBNF has no NUL, and UTF-8 no surrogates

// Measures what may follow each state, and leaves out those from which no match can be reached.
Automaton without_dead_ends(std::vector<Automaton::State> states) {
    std::vector<std::vector<int>> sources(states.size());
    std::vector<int> order;
    for (int index = 0; index < int(states.size()); ++index) {
        for (const auto & move : states[index].moves) {
            sources[move.second].push_back(index);
        }
        if (states[index].shortest == 0) {
            order.push_back(index);
        }
    }
    std::vector<int> n_unmeasured(states.size()), longest(states.size()), numbers(states.size());
    for (size_t at = 0; at < order.size(); ++at) {
        for (const int source : sources[order[at]]) {
            ++n_unmeasured[source];
            if (states[source].shortest == UNBOUNDED) {
                states[source].shortest = states[order[at]].shortest + 1;
                order.push_back(source);
            }
        }
    }
    order.erase(std::remove_if(order.begin(), order.end(), [&](int index) { return n_unmeasured[index] > 0; }), order.end());
    for (size_t at = 0; at < order.size(); ++at) { // never reaches a state that leads to a loop
        states[order[at]].longest = longest[order[at]];
        for (const int source : sources[order[at]]) {
            longest[source] = std::max(longest[source], longest[order[at]] + 1);
            if (--n_unmeasured[source] == 0) {
                order.push_back(source);
            }
        }
    }

    Automaton live;
    for (size_t index = 0; index < states.size(); ++index) {
        numbers[index] = states[index].shortest == UNBOUNDED ? -1 : int(live.states.size());
        if (numbers[index] >= 0) {
            live.states.push_back(std::move(states[index]));
        }
    }
    for (auto & state : live.states) {
        for (auto & move : state.moves) {
            move.second = numbers[move.second];
        }
        state.moves.erase(std::remove_if(state.moves.begin(), state.moves.end(), [](const auto & move) { return move.second < 0; }), state.moves.end());
    }
    return live;
}

} // namespace

CharRanges other_chars(CharRanges ranges) {
    std::sort(ranges.begin(), ranges.end());
    CharRanges others;
    uint32_t next = 0;
    for (const auto & [first, last] : ranges) {
        if (first > next) {
            others.push_back({ next, first - 1 });
        }
        next = std::max(next, last + 1);
    }
    if (next <= LAST_CHAR) {
        others.push_back({ next, LAST_CHAR });
    }
    return others;
}

Regexes::Id Regexes::intern(Kind kind, std::vector<int> items) {
    budget.spend(3 + items.size() / 2);
    size_t hash = size_t(kind);
    for (const int item : items) {
        hash = hash * 1000003 + size_t(item);
    }
    for (auto same = ids_.equal_range(hash); same.first != same.second; ++same.first) {
        if (const Node & known = nodes_[same.first->second]; known.kind == kind && known.items == items) {
            return same.first->second;
        }
    }

    budget.spend(8);
    Node node = { kind, std::move(items) };
    const size_t n_parts = kind == Kind::chars || kind == Kind::remainder ? 0 : kind == Kind::repeat ? 1 : node.items.size();
    size_t n_empty = 0;
    for (size_t at = 0; at < n_parts; ++at) {
        const Node & part = nodes_[node.items[at]];
        n_empty += part.matches_empty;
        node.depth = std::max(node.depth, part.depth + (kind == Kind::pair && at == 1 ? 0 : 1)); // tails are walked in loops
    }
    if (node.depth > MAX_DEPTH) {
        throw BeyondGrammar("it is nested too deeply");
    }
    node.matches_empty = kind == Kind::chars                              ? false :
                         kind == Kind::any_of                             ? n_empty > 0 :
                         kind == Kind::negation                           ? n_empty == 0 :
                         kind == Kind::repeat || kind == Kind::remainder ? node.items[1] == 0 : n_empty == n_parts;
    nodes_.push_back(std::move(node));
    return ids_.emplace(hash, Id(nodes_.size() - 1))->second;
}

Regexes::Id Regexes::chars(const CharRanges & ranges) {
    std::vector<int> ends;
    for (const auto & [first, last] : ranges.size() == 1 ? ranges : other_chars(other_chars(ranges))) {
        ends.insert(ends.end(), { int(first), int(last) });
    }
    return intern(Kind::chars, std::move(ends));
}

Regexes::Id Regexes::literal(const std::string & text) {
    std::vector<Id> parts;
    for (const uint32_t c : code_points(text)) {
        parts.push_back(intern(Kind::chars, { int(c), int(c) }));
    }
    return sequence(parts);
}

std::pair<Regexes::Id, Regexes::Id> Regexes::head_and_tail(Id id) const {
    const Node & node = nodes_[id];
    return node.kind == Kind::pair ? std::pair<Id, Id>(node.items[0], node.items[1]) : std::pair<Id, Id>(id, empty_);
}

// A sequence is a chain of pairs, so that what is left of it after a character exists already.
Regexes::Id Regexes::concatenate(Id head, Id tail) {
    if (head == nothing_ || tail == nothing_) {
        return nothing_;
    }
    if (head == empty_ || tail == empty_) {
        return head == empty_ ? tail : head;
    }
    if (nodes_[head].kind != Kind::pair) {
        return head == everything_ && head_and_tail(tail).first == everything_ ? tail : intern(Kind::pair, { head, tail });
    }
    std::vector<Id> parts;
    for (; head != empty_; head = head_and_tail(head).second) {
        parts.push_back(head_and_tail(head).first);
    }
    parts.push_back(tail);
    return sequence(parts);
}

Regexes::Id Regexes::sequence(const std::vector<Id> & parts) {
    Id whole = empty_;
    for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
        whole = concatenate(*part, whole);
    }
    return whole;
}

// True where it is plain that `wide` matches all that `narrow` does. Without this, nested counts take exponentially many states.
bool Regexes::covers(Id wide, Id narrow) const {
    for (int n_left = 8; wide != narrow; --n_left) {
        if (wide == empty_ || n_left == 0) {
            return false;
        }
        const auto [wide_head, wide_tail] = head_and_tail(wide);
        const auto [narrow_head, narrow_tail] = head_and_tail(narrow);
        const Node & outer = nodes_[wide_head], & inner = nodes_[narrow_head];
        const bool counts_within = outer.kind == Kind::repeat && inner.kind == Kind::repeat && outer.items[0] == inner.items[0] &&
            outer.items[1] <= inner.items[1] && unsigned(outer.items[2]) >= unsigned(inner.items[2]);
        if (wide_head == narrow_head || counts_within) {
            narrow = narrow_tail;
        } else if (!outer.matches_empty) {
            return false;
        }
        wide = wide_tail;
    }
    return true;
}

Regexes::Id Regexes::combine(Kind kind, const std::vector<Id> & parts) {
    const Id neutral = kind == Kind::any_of ? nothing_ : everything_, decisive = kind == Kind::any_of ? everything_ : nothing_;
    std::vector<Id> flat;
    for (const Id part : parts) {
        if (part == decisive) {
            return decisive;
        }
        if (nodes_[part].kind == kind) {
            flat.insert(flat.end(), nodes_[part].items.begin(), nodes_[part].items.end());
        } else if (part != neutral) {
            flat.push_back(part);
        }
    }
    budget.spend(1 + flat.size());
    std::sort(flat.begin(), flat.end());
    flat.erase(std::unique(flat.begin(), flat.end()), flat.end());
    if (kind == Kind::any_of && flat.size() <= MAX_COMPARED) {
        budget.spend(flat.size() * flat.size() / 2);
        for (size_t at = flat.size(); at-- > 0;) {
            if (std::any_of(flat.begin(), flat.end(), [&](Id other) { return other != flat[at] && covers(other, flat[at]); })) {
                flat.erase(flat.begin() + ptrdiff_t(at));
            }
        }
    }
    return flat.empty() ? neutral : flat.size() == 1 ? flat[0] : intern(kind, std::move(flat));
}

Regexes::Id Regexes::negate(Id inner) {
    return inner == nothing_ ? everything_ : inner == everything_ ? nothing_ : intern(Kind::negation, { inner });
}

Regexes::Id Regexes::repeat(Id inner, int least, int most) {
    return most == 0 ? empty_ : intern(Kind::repeat, { inner, nodes_[inner].matches_empty ? 0 : least, most });
}

Regexes::Moves Regexes::followed_by(Moves list, Id tail) {
    for (auto & move : list) {
        if (nodes_[move.second].kind == Kind::any_of) { // flat alternatives are recognised when they come again
            std::vector<Id> options = nodes_[move.second].items;
            for (Id & option : options) {
                option = concatenate(option, tail);
            }
            move.second = any_of(options);
        } else {
            move.second = concatenate(move.second, tail);
        }
    }
    return list;
}

Regexes::Moves Regexes::merge(Kind kind, const std::vector<Moves> & lists) {
    std::vector<uint32_t> ends;
    for (const Moves & list : lists) {
        for (const auto & move : list) {
            ends.push_back(move.first);
        }
    }
    budget.spend(4 + ends.size());
    std::sort(ends.begin(), ends.end());
    ends.erase(std::unique(ends.begin(), ends.end()), ends.end());

    Moves merged;
    std::vector<size_t> places(lists.size());
    std::vector<Id> targets(lists.size());
    for (const uint32_t end : ends) {
        budget.spend(1 + lists.size() / 4);
        for (size_t index = 0; index < lists.size(); ++index) {
            places[index] += lists[index][places[index]].first < end;
            targets[index] = lists[index][places[index]].second;
        }
        const Id target = combine(kind, targets);
        if (!merged.empty() && merged.back().second == target) {
            merged.pop_back();
        }
        merged.push_back({ end, target });
    }
    return merged;
}

Regexes::Moves Regexes::find_moves(Id id) {
    const Node & node = nodes_[id];
    Moves found;
    std::vector<Moves> lists;
    switch (node.kind) {
        case Kind::negation:
            found = moves(node.items[0]);
            for (auto & move : found) {
                move.second = negate(move.second);
            }
            return found;
        case Kind::repeat:
            return followed_by(moves(node.items[0]), repeat(node.items[0], std::max(node.items[1] - 1, 0), std::max(node.items[2] - 1, UNBOUNDED)));
        case Kind::pair:
            for (bool may_skip = true; may_skip && id != empty_;) {
                const auto [head, tail] = head_and_tail(id);
                lists.push_back(followed_by(moves(head), tail));
                may_skip = nodes_[head].matches_empty;
                id = tail;
            }
            return lists.size() == 1 ? lists[0] : merge(Kind::any_of, lists);
        case Kind::any_of:
        case Kind::all_of:
            for (const Id part : node.items) {
                lists.push_back(moves(part));
            }
            return merge(node.kind, lists);
        case Kind::remainder:
            found.push_back({ '0' - 1, nothing_ });
            for (int digit = 0; digit < 10; ++digit) {
                found.push_back({ '0' + digit, intern(Kind::remainder, { node.items[0], (node.items[1] * 10 + digit) % node.items[0] }) });
            }
            break;
        case Kind::chars:
        case Kind::empty:
            for (size_t at = 0; at < node.items.size(); at += 2) {
                if (node.items[at] > 0) {
                    found.push_back({ node.items[at] - 1, nothing_ });
                }
                found.push_back({ node.items[at + 1], empty_ });
            }
    }
    if (found.empty() || found.back().first < LAST_CHAR) {
        found.push_back({ LAST_CHAR, nothing_ });
    }
    return found;
}

const Regexes::Moves & Regexes::moves(Id id) {
    if (nodes_[id].moves.empty()) {
        Moves found = find_moves(id);
        nodes_[id].moves = std::move(found);
    }
    budget.spend(1 + nodes_[id].moves.size() / 2);
    return nodes_[id].moves;
}

bool Regexes::matches(Id id, const std::string & text) {
    for (const uint32_t c : code_points(text)) {
        const Moves & list = moves(id);
        id = std::lower_bound(list.begin(), list.end(), std::pair<uint32_t, Id>(std::min(c, LAST_CHAR), 0))->second;
    }
    return nodes_[id].matches_empty;
}

const Automaton & Regexes::automaton(Id start) {
    if (const auto known = automata_.find(start); known != automata_.end()) {
        return known->second;
    }
    const size_t last_step = budget.spent() + MAX_AUTOMATON_STEPS;
    std::vector<Id> found = { start };
    std::unordered_map<Id, int> numbers = { { start, 0 } };
    std::vector<Automaton::State> states;
    while (states.size() < found.size()) {
        budget.spend(20);
        if (budget.spent() > last_step) {
            throw BeyondGrammar("it is too large");
        }
        const Id id = found[states.size()];
        std::map<int, CharRanges> taken;
        uint32_t first = 0;
        for (const auto & [last, next] : moves(id)) {
            for (const auto & writable : WRITABLE) {
                if (next != nothing_ && first <= writable.second && last >= writable.first) {
                    const auto [place, is_new] = numbers.emplace(next, int(found.size()));
                    if (is_new) {
                        found.push_back(next);
                    }
                    taken[place->second].push_back({ std::max(first, writable.first), std::min(last, writable.second) });
                }
            }
            first = last + 1;
        }
        Automaton::State & state = states.emplace_back();
        state.shortest = nodes_[id].matches_empty ? 0 : UNBOUNDED;
        for (auto & [next, ranges] : taken) {
            state.moves.push_back({ std::move(ranges), next });
        }
    }
    return automata_[start] = without_dead_ends(std::move(states));
}

} // namespace lh
