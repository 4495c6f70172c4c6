#pragma once

// GBNF for arrays and objects, given that of their parts.

#include "grammar/rules.hpp"
#include "grammar/shape.hpp"

#include <tuple>

namespace lh::schemas {

inline const std::string QUOTE = R"("\"")", COMMA = R"("," space )";

// `items` is GBNF for one item or more.
std::string in_brackets(RuleWriter & out, const std::string & items, Count length);
std::string array_rule(RuleWriter & out, const std::vector<std::string> & first_items, const std::string & other_item, Count length);

std::string other_member(const std::string & names, const std::string & value);

// An object as a grammar sees it. Each `text` is GBNF for a name, a colon and a value.
struct ObjectLayout {
    struct Entry {
        std::string name, text;
        FormulaId value;
        bool required;
    };
    std::vector<Entry> entries;
    std::string others; // empty if there are none
    Count count;

    void add(RuleWriter & out, const Member & member, const std::string & value);
};

// Writes alternative objects as one automaton over their members. llama.cpp follows each possibility apart,
// so alternatives that began alike would double its work at each level of nesting.
class ObjectWriter {
  public:
    using Forks = std::set<std::set<FormulaId>>; // values that may stand under one name at once

    ObjectWriter(RuleWriter & out, const std::string & prefix) : out_(out), prefix_(prefix) {}

    std::string any_of(const std::vector<ObjectLayout> & layouts, Forks & forks);

  private:
    // Members in their order, as a list whose tails are shared. Its last cell stands for the other members.
    struct Cell {
        ObjectLayout::Entry entry;
        int next; // -1 in the last
        int n_entries, n_required;
        bool has_others;
    };
    struct Cursor {
        int cell;
        Count count; // of the members that may still come
        bool operator<(const Cursor & other) const { return std::tie(cell, count.least, count.most) < std::tie(other.cell, other.count.least, other.count.most); }
    };
    using State = std::set<Cursor>;

    int cell_of(const ObjectLayout::Entry & entry, int next);
    void add_cursor(State & state, int cell, Count count) const;
    bool may_close(const State & state) const;
    bool may_go_on(const State & state) const;
    std::string members_from(const State & state);
    std::string rest_after(const State & state);
    std::vector<std::string> next_members(const State & state, Forks & forks);

    RuleWriter & out_;
    const std::string prefix_;
    std::vector<Cell> cells_;
    std::map<std::tuple<std::string, bool, int>, int> cell_numbers_;
    std::map<State, std::string> rules_;
    std::vector<State> unwritten_;
};

} // namespace lh::schemas
