#pragma once

// GBNF for a string that a template writes without quotes or escapes, up to a closing tag.

#include "chat/any_order.hpp"
#include "json-schema.h"
#include "trie.h"

#include <tuple>

namespace lh {

// The tag ends a string only where blanks and one of the followers come after it. Anywhere else it is text.
struct StringEnding {
    std::string tag;
    std::vector<std::string> followers;
    bool on_own_line = false; // one newline before the tag is no part of the string, and the model may leave it out
};

inline constexpr std::string_view BLANKS = " \t\r\n";

// All strings of a grammar share these rules. Each function gives GBNF for what stands before the tag.
class RawStrings {
  public:
    // `tags` has GBNF for each special token that a string may hold, and its length. No character class matches those.
    RawStrings(StringEnding ending, const std::map<std::string, int> & tags, RuleSink add_rule);

    std::string within(const common_chat_schema_string & limits);
    std::string exactly(const std::string & text) const;

  private:
    struct Move {
        std::string symbols;
        size_t target;
        int length;
        bool is_newline;
    };
    using Place = std::tuple<size_t, int, int>; // a state of the search for the ending; the least and the most characters to come

    std::string matching(const common_chat_schema_string & limits, bool seeks_ending) const;
    std::string rule_at(const Place & place);
    std::string options_at(const Place & place);
    std::string coarsely_counted(int most);

    StringEnding ending_;
    RuleSink add_rule_;
    std::vector<std::vector<Move>> moves_; // from each state; none completes the ending
    std::string end_;
    std::set<Place> named_;
    std::vector<Place> unwritten_;
};

} // namespace lh
