#pragma once

// Writing GBNF. A rule's name comes from what it matches, so the schemas of one request share their rules.

#include "grammar/regex.hpp"

namespace lh {

using GbnfRules = std::map<std::string, std::string>; // bodies, by name

using Spelling = Regexes::Spelling;

// Letters and digits that stand for this text in a rule's name.
std::string name_digest(const std::string & text);

// Copies the rules that `expression` needs.
void copy_rules(const GbnfRules & from, const std::string & expression, GbnfRules & to);

// Each function adds what rules it needs, and returns GBNF that can stand in a sequence.
struct RuleWriter {
    GbnfRules & rules;
    Budget & budget;

    static std::string literal(const std::string & text);
    void define(const std::string & name, const std::vector<std::string> & options);
    std::string any_of(const std::vector<std::string> & options);
    std::string one_char(const CharRanges & ranges, Spelling spelling);
    std::string counted(const std::string & item, int least, int most);
    std::string texts(const Automaton & automaton, int max_length, Spelling spelling);

  private:
    std::string exactly(const std::string & item, int count);
    std::string at_most(const std::string & item, int count);
};

} // namespace lh
