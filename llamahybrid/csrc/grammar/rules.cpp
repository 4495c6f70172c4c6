#include "grammar/rules.hpp"

#include <algorithm>
#include <cctype>
#include <set>
#include <tuple>

namespace lh {
namespace {

constexpr int COUNT_BASE = 64;
constexpr size_t MAX_EXACT_RULES = 16384;
constexpr int CHUNK = 256, CHUNK_SLACK = 12, MIN_LAST_PART = CHUNK + 64;
const std::string NO_TEXT = "\"\"";
const std::map<uint32_t, char> JSON_ESCAPES = { { '"', '"' }, { '\\', '\\' }, { '/', '/' }, { '\n', 'n' }, { '\r', 'r' }, { '\t', 't' }, { '\b', 'b' }, { '\f', 'f' } };
const std::string HEX = "[0-9a-fA-F]";
// Of any character but NUL. A surrogate comes with its partner, and the two count as one character.
const std::string UNICODE_ESCAPE = R"("u" ([1-9a-cefA-CEF] )" + HEX + R"( | "0" [1-9a-fA-F] | [dD] [0-7] | [dD] [89abAB] )" + HEX + " " + HEX +
    R"( "\\u" [dD] [c-fC-F]) )" + HEX + " " + HEX + R"( | "u00" ([1-9a-fA-F] )" + HEX + R"( | "0" [1-9a-fA-F]))";

std::string escaped(uint32_t c) {
    if (c < 0x80 && std::isalnum(int(c))) {
        return std::string(1, char(c));
    }
    std::string text = c < 0x100 ? "\\x" : "\\U";
    for (int shift = c < 0x100 ? 4 : 28; shift >= 0; shift -= 4) {
        text += "0123456789ABCDEF"[(c >> shift) & 15];
    }
    return text;
}

std::string char_class(const CharRanges & ranges) {
    std::string text;
    for (const auto & [first, last] : ranges) {
        text += first == last ? escaped(first) : escaped(first) + "-" + escaped(last);
    }
    return "[" + text + "]";
}

std::string joined(const std::vector<std::string> & options) {
    std::string text;
    for (const std::string & option : options) {
        text += text.empty() ? "" : " | ";
        text += option;
    }
    return text;
}

// The rules of one automaton: one for each state, and under a limit one for each state and count of characters left.
class TextWriter {
  public:
    TextWriter(RuleWriter & writer, const Automaton & automaton, Spelling spelling) : out_(writer), states_(automaton.states) {
        std::map<CharRanges, std::string> classes;
        std::string contents;
        for (const Automaton::State & state : states_) {
            out_.budget.spend(8 + 8 * state.moves.size());
            auto & spelled = chars_.emplace_back();
            for (const auto & [ranges, next] : state.moves) {
                std::string & known = classes[ranges];
                spelled.push_back(known.empty() ? known = out_.one_char(ranges, spelling) : known);
                contents += known + std::to_string(next);
            }
            contents += state.shortest == 0 ? "." : ";";
        }
        prefix_ = "t" + name_digest(contents) + "-";
    }

    std::string whole(int max_length) {
        const int home = max_length >= CHUNK + MIN_LAST_PART && is_costly(max_length) ? home_state() : -1;
        if (home < 0) {
            return to_end(0, max_length);
        }
        // A grammar's stack can count chunks, if each ends in the same state.
        const int n_chunks = (max_length - MIN_LAST_PART) / CHUNK, last_part = max_length - n_chunks * CHUNK;
        const std::string first = to_home(0, CHUNK, home), next = first.empty() ? "" : to_home(home, CHUNK, home);
        if (next.empty() || states_[0].shortest > last_part || states_[home].shortest > last_part) {
            return to_end(0, max_length);
        }
        return out_.any_of({ to_end(0, last_part), first + " " + out_.counted(next, 0, n_chunks - 1) + " " + to_end(home, last_part) });
    }

  private:
    bool only_loops(int state) const { return states_[state].moves.size() == 1 && states_[state].moves[0].second == state; }

    bool needs_count(int state, int n_left) const { return n_left != UNBOUNDED && unsigned(states_[state].longest) > unsigned(n_left); }

    bool is_costly(int max_length) const {
        size_t n_rules = 0;
        for (std::set<int> layer = { 0 }; !layer.empty() && max_length > 0 && n_rules <= MAX_EXACT_RULES; --max_length) {
            std::set<int> next;
            for (const int state : layer) {
                if (needs_count(state, max_length) && !only_loops(state)) {
                    ++n_rules;
                    for (const auto & move : states_[state].moves) {
                        next.insert(move.second);
                    }
                }
            }
            layer.swap(next);
        }
        out_.budget.spend(4 * n_rules);
        return n_rules > MAX_EXACT_RULES;
    }

    // Where a long text spends most of its time; -1 if none is long.
    int home_state() const {
        int home = -1;
        std::pair<uint32_t, bool> best;
        for (int state = 0; state < int(states_.size()); ++state) {
            uint32_t n_looping = 0;
            for (const auto & [ranges, next] : states_[state].moves) {
                for (const auto & range : ranges) {
                    n_looping += next == state ? range.second - range.first + 1 : 0;
                }
            }
            const std::pair<uint32_t, bool> rank = { n_looping, states_[state].shortest == 0 };
            if (states_[state].longest == UNBOUNDED && (home < 0 || rank > best)) {
                home = state;
                best = rank;
            }
        }
        return home;
    }

    std::string to_end(int start, int max_length) {
        std::vector<std::tuple<std::string, int, int>> open;
        const auto rule_of = [&](int state, int n_left) {
            n_left = needs_count(state, n_left) ? n_left : UNBOUNDED;
            std::string name = prefix_ + std::to_string(state) + (n_left == UNBOUNDED ? "" : "-" + std::to_string(n_left));
            if (out_.rules.emplace(name, "").second) {
                open.emplace_back(name, state, n_left);
            }
            return name;
        };
        const std::string first = rule_of(start, max_length);
        while (!open.empty()) {
            const auto [name, state, n_left] = std::move(open.back());
            open.pop_back();
            if (n_left != UNBOUNDED && only_loops(state)) {
                out_.define(name, { out_.counted(chars_[state][0], 0, n_left) });
                continue;
            }
            std::vector<std::string> options;
            for (size_t index = 0; index < chars_[state].size(); ++index) {
                if (const int next = states_[state].moves[index].second; n_left == UNBOUNDED || states_[next].shortest < n_left) {
                    options.push_back(chars_[state][index] + " " + rule_of(next, std::max(n_left - 1, UNBOUNDED)));
                }
            }
            if (states_[state].shortest == 0) {
                options.push_back(NO_TEXT);
            }
            out_.define(name, options);
        }
        return first;
    }

    // Ends as soon as it is at home and has nearly used up its characters. Empty if it cannot get there.
    std::string to_home(int state, int n_left, int home) {
        if (state == home && n_left <= CHUNK_SLACK) {
            return NO_TEXT;
        }
        const std::string name = prefix_ + std::to_string(state) + "-chunk-" + std::to_string(n_left);
        if (n_left == 0 || lost_.count({ state, n_left }) || out_.rules.count(name)) {
            return out_.rules.count(name) ? name : "";
        }
        out_.budget.spend(10 * chars_[state].size());
        std::vector<std::string> options;
        for (size_t index = 0; index < chars_[state].size(); ++index) {
            if (const std::string rest = to_home(states_[state].moves[index].second, n_left - 1, home); !rest.empty()) {
                options.push_back(chars_[state][index] + " " + rest);
            }
        }
        if (options.empty()) {
            lost_.insert({ state, n_left });
            return "";
        }
        out_.define(name, options);
        return name;
    }

    RuleWriter & out_;
    const std::vector<Automaton::State> & states_;
    std::vector<std::vector<std::string>> chars_; // of each state's moves
    std::set<std::pair<int, int>> lost_;
    std::string prefix_;
};

} // namespace

std::string name_digest(const std::string & text) {
    std::string digits;
    for (size_t hash = std::hash<std::string>()(text); hash > 0; hash /= 62) {
        digits += "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"[hash % 62];
    }
    return digits;
}

void copy_rules(const GbnfRules & from, const std::string & expression, GbnfRules & to) {
    for (std::vector<const std::string *> open = { &expression }; !open.empty();) {
        const std::string & body = *open.back();
        open.pop_back();
        for (size_t at = 0; at < body.size(); ++at) {
            if (body[at] == '"' || body[at] == '[') {
                for (const char closing = body[at++] == '"' ? '"' : ']'; body[at] != closing; ++at) {
                    at += body[at] == '\\';
                }
            } else if (std::isalpha(static_cast<unsigned char>(body[at]))) {
                const size_t end = std::min(body.find_first_of(" )?*", at), body.size());
                if (const auto rule = from.find(body.substr(at, end - at)); rule != from.end() && to.insert(*rule).second) {
                    open.push_back(&rule->second);
                }
                at = end;
            }
        }
    }
}

std::string RuleWriter::literal(const std::string & text) {
    std::string quoted = "\"";
    for (const char c : text) {
        quoted += c == '"' || c == '\\' ? std::string{ '\\', c } : static_cast<unsigned char>(c) < ' ' ? escaped(uint32_t(c)) : std::string(1, c);
    }
    return quoted + "\"";
}

void RuleWriter::define(const std::string & name, const std::vector<std::string> & options) {
    budget.spend(40 + 16 * options.size());
    rules[name] = joined(options);
}

std::string RuleWriter::any_of(const std::vector<std::string> & options) {
    const std::string name = "r" + name_digest(joined(options));
    define(name, options);
    return name;
}

std::string RuleWriter::one_char(const CharRanges & ranges, Spelling spelling) {
    if (spelling == Spelling::raw) {
        return ranges.size() <= 2 ? char_class(ranges) : any_of({ char_class(ranges) });
    }
    const auto holds = [&](uint32_t c) { return std::any_of(ranges.begin(), ranges.end(), [&](const auto & range) { return range.first <= c && c <= range.second; }); };
    CharRanges excluded = other_chars(ranges), letters;
    const bool is_any = std::all_of(excluded.begin(), excluded.end(), [](const auto & range) { return range.second == 0 || (range.first >= 0xD800 && range.second <= 0xDFFF); });
    excluded.insert(excluded.end(), { { 0, 0x1F }, { '"', '"' }, { '\\', '\\' }, { 0xD800, 0xDFFF } });
    const CharRanges plain = other_chars(excluded);

    std::vector<std::string> options, escapes;
    for (const auto & [c, letter] : JSON_ESCAPES) {
        if (holds(c) && (c != '/' || is_any)) {
            letters.push_back({ uint32_t(letter), uint32_t(letter) });
        }
    }
    if (!letters.empty()) {
        escapes.push_back(char_class(letters));
    }
    if (is_any) {
        escapes.push_back(UNICODE_ESCAPE + (holds(0) ? R"( | "u0000")" : ""));
    }
    for (const uint32_t high : { 0u, 1u }) {
        std::string lows;
        for (uint32_t low = 0; low < 16 && !is_any; ++low) {
            lows += holds(high * 16 + low) && !JSON_ESCAPES.count(high * 16 + low) ? std::string(1, "0123456789abcdef"[low]) : "";
        }
        if (!lows.empty()) {
            escapes.push_back("\"u00" + std::to_string(high) + "\" [" + lows + "]");
        }
    }
    budget.spend(20 + 4 * ranges.size());
    if (escapes.empty()) {
        return one_char(plain, Spelling::raw);
    }
    if (!plain.empty()) {
        options.push_back(char_class(plain));
    }
    options.push_back(R"("\\" )" + any_of(escapes));
    return any_of(options);
}

std::string RuleWriter::exactly(const std::string & item, int count) {
    if (count <= 1) {
        return count == 0 ? NO_TEXT : item;
    }
    const std::string half = exactly(item, count / 2);
    return any_of({ half + " " + half + (count % 2 ? " " + item : "") });
}

// GBNF's own counts stop at 2,000. These go by digits, and the parser follows one possibility for each digit.
std::string RuleWriter::at_most(const std::string & item, int count) {
    if (count == 0) {
        return NO_TEXT;
    }
    const std::string name = "n" + name_digest(item) + "-" + std::to_string(count);
    if (!rules.count(name)) {
        int unit = 1;
        while (count / unit >= 2 * COUNT_BASE) {
            unit *= COUNT_BASE;
        }
        define(name, { exactly(item, unit) + " " + at_most(item, count - unit), at_most(item, unit - 1) });
    }
    return name;
}

std::string RuleWriter::counted(const std::string & item, int least, int most) {
    if (most != UNBOUNDED) {
        return exactly(item, least) + " " + at_most(item, most - least);
    }
    const std::string name = "n" + name_digest(item);
    define(name, { item + " " + name, NO_TEXT });
    return exactly(item, least) + " " + name;
}

std::string RuleWriter::texts(const Automaton & automaton, int max_length, Spelling spelling) {
    if (automaton.states.empty() || unsigned(automaton.states[0].shortest) > unsigned(max_length)) {
        throw BeyondGrammar("no value fits it");
    }
    return TextWriter(*this, automaton, spelling).whole(max_length);
}

std::string Regexes::to_grammar(Id start, Spelling spelling, const std::string & name, const AddRule & add_rule, int max_length) {
    GbnfRules rules;
    const std::string whole = RuleWriter{ rules, budget }.texts(automaton(start), max_length, spelling);
    for (const auto & rule : rules) {
        add_rule(rule.first, rule.second);
    }
    return add_rule(name + "-" + whole, whole);
}

} // namespace lh
