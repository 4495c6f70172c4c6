#include "chat/raw_strings.hpp"

#include "common.h"
#include "grammar/code_points.hpp"
#include "grammar/values.hpp"
#include "json-schema-to-grammar.h"

#include <algorithm>

namespace lh {
namespace {

// Each length takes a rule for each state of the search.
constexpr int MAX_EXACT_LENGTH = 1000, MAX_LEAST_LENGTH = 2000, MAX_LENGTH = 1000000;
constexpr int MAX_LENGTH_BESIDE_PATTERN = 100;

} // namespace

RawStrings::RawStrings(StringEnding ending, const std::map<std::string, int> & tags, RuleSink add_rule) : ending_(std::move(ending)), add_rule_(std::move(add_rule)) {
    end_ = add_rule_("text-end", ending_.on_own_line ? R"("\n"?)" : R"("")");
    std::vector<std::string> endings;
    for (const std::string & follower : ending_.followers) {
        endings.push_back(ending_.tag + follower);
    }
    const common_aho_corasick search(endings);
    size_t after_tag = 0;
    for (const uint32_t letter : code_points(ending_.tag)) {
        after_tag = search.next(after_tag, common_trie::symbol::codepoint(letter));
    }
    std::set<common_trie::symbol> letters = search.alphabet;
    for (const char blank : BLANKS) {
        letters.insert(common_trie::symbol::codepoint(uint32_t(blank)));
    }

    moves_.resize(search.num_states());
    for (size_t state = 0; state < moves_.size(); ++state) {
        std::string taken;
        for (const common_trie::symbol letter : letters) {
            const bool waits = state == after_tag && letter.value < 128 && BLANKS.find(char(letter.value)) != std::string_view::npos;
            const bool is_newline = ending_.on_own_line && letter.value == '\n';
            if (const size_t target = waits ? state : search.next(state, letter); target || is_newline) {
                taken += class_member(letter.value);
                if (!search.is_terminal(target)) {
                    moves_[state].push_back({ "[" + class_member(letter.value) + "]", target, 1, is_newline });
                }
            }
        }
        moves_[state].push_back({ "[^" + taken + "]", 0, 1, false });
    }
    for (const auto & [tag, length] : tags) {
        moves_[0].push_back({ tag, 0, length, false });
    }
}

std::string RawStrings::exactly(const std::string & text) const {
    return ending_.on_own_line && string_ends_with(text, "\n") ? gbnf_format_literal(text + "\n") : gbnf_format_literal(text) + " " + end_;
}

std::string RawStrings::within(const common_chat_schema_string & limits) {
    // Keeping out the tag's first character takes no more states than the pattern has, unlike searching for the whole ending.
    for (const bool seeks_ending : { true, false }) {
        try {
            if (!limits.pattern.empty()) {
                return matching(limits, seeks_ending);
            }
        } catch (const BeyondGrammar &) { // if both fail, check_schema has refused a strict tool
        }
    }
    const bool has_most = limits.max_length >= limits.min_length && limits.max_length <= MAX_LENGTH;
    const std::string first = rule_at({ 0, std::min(limits.min_length, MAX_LEAST_LENGTH), has_most ? limits.max_length : UNBOUNDED });
    while (!unwritten_.empty()) {
        const Place place = unwritten_.back();
        unwritten_.pop_back();
        add_rule_(rule_at(place), options_at(place));
    }
    return first;
}

std::string RawStrings::matching(const common_chat_schema_string & limits, bool seeks_ending) const {
    Regexes r;
    const Regexes::Id any = r.any_text();
    std::vector<Regexes::Id> followers;
    for (const std::string & follower : ending_.followers) {
        followers.push_back(r.literal(follower));
    }
    // With a long count, the followers' states would be too many.
    const Regexes::Id blanks = r.repeat(r.chars({ { '\t', '\n' }, { '\r', '\r' }, { ' ', ' ' } }), 0, UNBOUNDED);
    const Regexes::Id after_tag = limits.max_length > MAX_LENGTH_BESIDE_PATTERN ? any : r.sequence({ blanks, r.any_of(followers), any });
    const uint32_t first = code_points(ending_.tag).front();
    const Regexes::Id unended = seeks_ending ? r.negate(r.sequence({ any, r.literal(ending_.tag), after_tag })) :
                                               r.repeat(r.chars(other_chars({ { first, first } })), 0, UNBOUNDED);
    const Regexes::Id text = r.all_of({ strings_within(r, limits, UNBOUNDED), unended });
    const auto rule_of = [&](Regexes::Id id) { return r.to_grammar(id, Regexes::Spelling::raw, "text", add_rule_, limits.max_length); };
    if (!ending_.on_own_line) {
        return rule_of(text);
    }
    const Regexes::Id without_newline = r.all_of({ text, r.negate(r.sequence({ any, r.literal("\n") })) });
    if (r.automaton(without_newline).states.empty()) {
        return rule_of(text) + R"( "\n")";
    }
    return "(" + rule_of(text) + R"( "\n" | )" + rule_of(without_newline) + ")";
}

std::string RawStrings::rule_at(const Place & place) {
    if (named_.insert(place).second) {
        unwritten_.push_back(place);
    }
    const auto & [state, least, most] = place;
    return "text-" + std::to_string(state) + "-" + std::to_string(least) + (most == UNBOUNDED ? "" : "-" + std::to_string(most));
}

std::string RawStrings::options_at(const Place & place) {
    const auto & [state, least, most] = place;
    if (state == 0 && least == 0 && most > MAX_EXACT_LENGTH) {
        return coarsely_counted(most);
    }
    std::vector<std::string> options;
    for (const Move & move : moves_[state]) {
        // A last newline is read as the tag's, so it cannot be the character that makes the string long enough.
        const int next_least = move.is_newline && least == 1 ? 1 : std::max(least - move.length, 0);
        const int next_most = most == UNBOUNDED ? most : most - (most > MAX_EXACT_LENGTH ? least - next_least : move.length);
        if (most == UNBOUNDED || next_most >= next_least) {
            options.push_back(move.symbols + " " + rule_at({ move.target, next_least, next_most }));
        }
    }
    if (least == 0 || (least == 1 && ending_.on_own_line)) {
        options.push_back(least ? R"("\n\n")" : end_);
    }
    return string_join(options, " | ");
}

// Here, letters that could have begun the ending count as one character with the letter that shows they do not.
std::string RawStrings::coarsely_counted(int most) {
    const auto unit = [](size_t state) { return "text-unit-" + std::to_string(state); };
    const auto last = [](size_t state) { return "text-last-" + std::to_string(state); };
    for (size_t state = 0; state < moves_.size(); ++state) {
        std::vector<std::string> of_unit, of_last = { end_ };
        for (const Move & move : moves_[state]) {
            of_unit.push_back(move.symbols + (move.target ? " " + unit(move.target) : ""));
            if (move.target) {
                of_last.push_back(move.symbols + " " + last(move.target));
            }
        }
        add_rule_(unit(state), string_join(of_unit, " | "));
        add_rule_(last(state), string_join(of_last, " | "));
    }
    const auto times = [](const std::string & rule, int least, int count) { return count ? string_format("%s{%d,%d}", rule.c_str(), least, count) : ""; };
    const std::string block = add_rule_("text-block", times(unit(0), MAX_EXACT_LENGTH, MAX_EXACT_LENGTH));
    const std::string part = add_rule_("text-part", times(unit(0), 0, MAX_EXACT_LENGTH - 1));
    const int n_blocks = most / MAX_EXACT_LENGTH;
    return "(" + times(block, 0, n_blocks - 1) + " " + part + " | " + times(block, n_blocks, n_blocks) + " " + times(unit(0), 0, most % MAX_EXACT_LENGTH) + ") " + last(0);
}

} // namespace lh
