#include "grammar/containers.hpp"

#include <algorithm>

namespace lh::schemas {
namespace {

const std::string COLON = R"( space ":" space )", CLOSE = R"(space "}")";

// How many members a rule lists before it hands on to another. llama.cpp refuses a chain of more than 256 rules.
int n_listed(int n_entries) {
    return n_entries % 256 == 0 ? 256 : n_entries % 16 == 0 ? 16 : 1;
}

Count one_fewer(Count count) {
    return { std::max(count.least - 1, 0), count.most == INT_MAX ? INT_MAX : count.most - 1 };
}

} // namespace

std::string in_brackets(RuleWriter & out, const std::string & items, Count length) {
    const std::string filled = items + R"( space "]")";
    return R"("[" space )" + (length.most == 0 ? R"("]")" : length.least > 0 ? filled : out.any_of({ filled, R"("]")" }));
}

std::string array_rule(RuleWriter & out, const std::vector<std::string> & first_items, const std::string & other_item, Count length) {
    const int n_first = std::max(int(first_items.size()), 1);
    const int n_others = length.most == INT_MAX ? UNBOUNDED : std::max(length.most - n_first, 0);
    std::string rest = n_others == 0 ? "" : out.counted(out.any_of({ COMMA + other_item }), std::max(length.least - n_first, 0), n_others);
    for (int index = n_first - 1; index > 0; --index) {
        const std::string more = COMMA + first_items[index] + " " + rest;
        rest = index < length.least ? out.any_of({ more }) : out.any_of({ more, R"("")" });
    }
    return in_brackets(out, (first_items.empty() ? other_item : first_items[0]) + " " + rest, length);
}

std::string other_member(const std::string & names, const std::string & value) {
    return QUOTE + " " + names + " " + QUOTE + COLON + value;
}

void ObjectLayout::add(RuleWriter & out, const Member & member, const std::string & value) {
    out.budget.spend(member.name.size() / 4);
    const std::string name = Json(member.name).dump();
    entries.push_back({ name, out.any_of({ RuleWriter::literal(name) + COLON + value }), member.value, member.required });
}

int ObjectWriter::cell_of(const ObjectLayout::Entry & entry, int next) {
    out_.budget.spend(30);
    const auto [known, is_new] = cell_numbers_.emplace(std::tuple(entry.text, entry.required, next), int(cells_.size()));
    if (is_new) {
        cells_.push_back(next < 0 ? Cell{ entry, next, 0, 0, !entry.text.empty() } :
                                    Cell{ entry, next, cells_[next].n_entries + 1, cells_[next].n_required + entry.required, cells_[next].has_others });
    }
    return known->second;
}

// Adds nothing that cannot be finished. Other members may repeat a name, so they count as one towards the least.
void ObjectWriter::add_cursor(State & state, int cell, Count count) const {
    const Cell & rest = cells_[cell];
    if (std::max(count.least, rest.n_required) <= std::min(count.most, rest.n_entries + rest.has_others)) {
        state.insert({ cell, { count.least <= rest.n_required ? 0 : count.least, !rest.has_others && count.most >= rest.n_entries ? INT_MAX : count.most } });
    }
}

bool ObjectWriter::may_close(const State & state) const {
    return std::any_of(state.begin(), state.end(), [&](const Cursor & at) { return at.count.least == 0 && cells_[at.cell].n_required == 0; });
}

bool ObjectWriter::may_go_on(const State & state) const {
    return std::any_of(state.begin(), state.end(), [&](const Cursor & at) { return at.count.most > 0 && (cells_[at.cell].n_entries > 0 || cells_[at.cell].has_others); });
}

// One member or more, and the closing brace.
std::string ObjectWriter::members_from(const State & state) {
    out_.budget.spend(10 + 4 * state.size());
    const auto [known, is_new] = rules_.emplace(state, prefix_ + "m" + std::to_string(rules_.size()));
    if (is_new) {
        unwritten_.push_back(state);
    }
    return known->second;
}

std::string ObjectWriter::rest_after(const State & state) {
    if (!may_go_on(state)) {
        return CLOSE;
    }
    return may_close(state) ? out_.any_of({ COMMA + members_from(state), CLOSE }) : COMMA + members_from(state);
}

std::vector<std::string> ObjectWriter::next_members(const State & state, Forks & forks) {
    std::vector<std::string> options;
    std::map<std::string, State> moves;
    std::map<std::string, std::set<FormulaId>> values;
    for (const Cursor & start : state) {
        if (const Cell & last = cells_[start.cell]; state.size() == 1 && last.next < 0) {
            return { last.entry.text + " " + out_.counted(out_.any_of({ COMMA + last.entry.text }), 0, one_fewer(start.count).limit()) + " " + CLOSE };
        }
        for (int at = start.cell; at >= 0; at = cells_[at].entry.required ? -1 : cells_[at].next) {
            const Cell & cell = cells_[at];
            out_.budget.spend(16);
            if (state.size() == 1 && cells_[start.cell].n_entries - cell.n_entries == n_listed(cells_[start.cell].n_entries)) {
                State skipped; // shares its rule, or many optional members would take a square's worth
                add_cursor(skipped, at, start.count);
                if (may_go_on(skipped)) {
                    options.push_back(members_from(skipped));
                }
                break;
            }
            if (!cell.entry.text.empty() && start.count.most > 0 && (cell.next >= 0 || start.count.least <= 1)) {
                add_cursor(moves[cell.entry.text], cell.next < 0 ? at : cell.next, one_fewer(start.count));
                values[cell.entry.name].insert(cell.entry.value);
            }
        }
    }
    for (const auto & [text, next] : moves) {
        if (!next.empty()) {
            options.push_back(text + " " + rest_after(next));
        }
    }
    for (const auto & named : values) {
        if (named.second.size() > 1) {
            forks.insert(named.second);
        }
    }
    return options;
}

std::string ObjectWriter::any_of(const std::vector<ObjectLayout> & layouts, Forks & forks) {
    State start;
    for (const ObjectLayout & layout : layouts) {
        std::vector<ObjectLayout::Entry> entries = layout.entries;
        for (int n_orders = 0; n_orders < 2; ++n_orders) { // the schema's order, and that with the required ones first
            int cell = cell_of({ "", layout.others, ANYTHING, false }, -1);
            for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
                cell = cell_of(*entry, cell);
            }
            add_cursor(start, cell, layout.count);
            const auto is_required = [](const ObjectLayout::Entry & entry) { return entry.required; };
            if (std::is_partitioned(entries.begin(), entries.end(), is_required)) {
                break;
            }
            std::stable_partition(entries.begin(), entries.end(), is_required);
        }
    }
    std::vector<std::string> options;
    if (may_go_on(start)) {
        options.push_back(members_from(start));
    }
    if (may_close(start)) {
        options.push_back(R"("}")");
    }
    while (!unwritten_.empty()) {
        const State state = std::move(unwritten_.back());
        unwritten_.pop_back();
        out_.define(rules_.at(state), next_members(state, forks));
    }
    return R"("{" space )" + (options.size() == 1 ? options[0] : out_.any_of(options));
}

} // namespace lh::schemas
