#pragma once

#include "grammar/budget.hpp"

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

namespace lh {

using CharRanges = std::vector<std::pair<uint32_t, uint32_t>>; // of code points, both ends included
using AddRule = std::function<std::string(const std::string & name, const std::string & rule)>;
constexpr uint32_t LAST_CHAR = 0x10FFFF;
constexpr int UNBOUNDED = -1;

CharRanges other_chars(CharRanges ranges);

// A DFA without dead ends. It starts in its first state, and has none if no text matches.
struct Automaton {
    struct State {
        std::vector<std::pair<CharRanges, int>> moves;
        int shortest = UNBOUNDED, longest = UNBOUNDED; // of the texts that may follow
    };
    std::vector<State> states;
};

// Regular expressions with intersection and complement, so that a pattern, a lookahead and a length
// can hold at once. Equal expressions share an id, which makes their derivatives the states of a DFA.
class Regexes {
  public:
    using Id = int;
    enum class Spelling { raw, json_string };

    Id chars(const CharRanges & ranges);
    Id literal(const std::string & text);
    Id sequence(const std::vector<Id> & parts);
    Id any_of(const std::vector<Id> & parts) { return combine(Kind::any_of, parts); }
    Id all_of(const std::vector<Id> & parts) { return combine(Kind::all_of, parts); }
    Id negate(Id inner);
    Id repeat(Id inner, int least, int most);
    Id any_text(int least = 0, int most = UNBOUNDED) { return repeat(chars({ { 0, LAST_CHAR } }), least, most); }
    Id multiples_of(int divisor) { return intern(Kind::remainder, { divisor, 0 }); } // in decimal digits

    bool matches(Id id, const std::string & text);
    const Automaton & automaton(Id start);

    // Adds GBNF rules that have no dead end, and returns the name of one for the whole text. A length costs far less
    // as `max_length` than as a part of the expression.
    std::string to_grammar(Id start, Spelling spelling, const std::string & name, const AddRule & add_rule, int max_length = UNBOUNDED);

    Budget budget;
    std::map<std::pair<std::string, bool>, Id> parsed; // parse_pattern's results

  private:
    enum class Kind { chars, empty, pair, any_of, all_of, negation, repeat, remainder };
    using Moves = std::vector<std::pair<uint32_t, Id>>; // the derivative for the characters up to each of these
    struct Node {
        Kind kind;
        std::vector<int> items; // ids; but the ends of ranges, a repeat's counts after its id, and a divisor with its remainder
        bool matches_empty = false;
        int depth = 0;
        Moves moves = {};
    };

    Id intern(Kind kind, std::vector<int> items);
    Id concatenate(Id head, Id tail);
    Id combine(Kind kind, const std::vector<Id> & parts);
    std::pair<Id, Id> head_and_tail(Id id) const;
    bool covers(Id wide, Id narrow) const;
    Moves followed_by(Moves moves, Id tail);
    Moves merge(Kind kind, const std::vector<Moves> & lists);
    Moves find_moves(Id id);
    const Moves & moves(Id id);

    std::unordered_multimap<size_t, Id> ids_; // by hash
    std::deque<Node> nodes_;
    std::map<Id, Automaton> automata_;
    const Id nothing_ = intern(Kind::chars, {}), empty_ = intern(Kind::empty, {}), everything_ = any_text();
};

} // namespace lh
