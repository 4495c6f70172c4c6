#include "grammar/pattern.hpp"

#include "unicode.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <optional>

namespace lh {
namespace {

constexpr int MAX_DEPTH = 64, MAX_UNROLLED = 16;
const CharRanges NOT_ASCII = { { 0x80, LAST_CHAR } };
const std::map<uint32_t, CharRanges> CLASSES = {
    { 'd', { { '0', '9' } } },
    { 'w', { { '0', '9' }, { 'A', 'Z' }, { '_', '_' }, { 'a', 'z' } } },
    { 's', { { '\t', '\r' }, { ' ', ' ' } } },
};
// Regex engines differ on whether these belong to \d, \w and \s.
const std::map<uint32_t, CharRanges> DISPUTED = {
    { 'd', { { 0x660, 0x1C59 }, { 0xA620, 0xABF9 }, { 0xFF10, 0xFF19 }, { 0x104A0, 0x1E959 }, { 0x1FBF0, 0x1FBF9 } } },
    { 'w', NOT_ASCII },
    { 's', { { 0x1C, 0x1F }, { 0x85, 0x85 }, { 0xA0, 0xA0 }, { 0x1680, 0x1680 }, { 0x2000, 0x200A }, { 0x2028, 0x202F }, { 0x205F, 0x205F }, { 0x3000, 0x3000 }, { 0xFEFF, 0xFEFF } } },
};
const std::map<uint32_t, uint32_t> CONTROLS = { { 'n', '\n' }, { 'r', '\r' }, { 't', '\t' }, { 'f', '\f' }, { 'v', '\v' }, { '0', 0 } };

using Id = Regexes::Id;

// What the text must be from some place to its end, if that place is the text's start and if it is not.
struct Rest {
    Id at_start, later;
};

// A part of a pattern. One with an anchor or a lookahead is no expression by itself, as it depends on what follows.
struct Piece {
    Id plain = 0;
    std::function<Rest(Rest)> before = {};
};

class Parser {
  public:
    Parser(Regexes & regexes, const std::string & pattern, bool widest) : r_(regexes), text_(pattern), widest_(widest) {}

    Id whole() {
        ignores_case_ = takes("(?i)");
        const Rest found = before(alternatives(), { r_.any_text(), r_.any_text() });
        if (at_ != text_.size()) {
            throw BeyondGrammar("it has an unmatched )");
        }
        return found.at_start == found.later ? r_.sequence({ r_.any_text(), found.later }) :
                                               r_.any_of({ found.at_start, r_.sequence({ r_.any_text(1), found.later }) });
    }

  private:
    bool sees(const std::string & start) const { return text_.compare(at_, start.size(), start) == 0; }

    bool takes(const std::string & start) { return sees(start) && (at_ += start.size(), true); }

    bool sees_digit() const { return at_ < text_.size() && text_[at_] >= '0' && text_[at_] <= '9'; }

    uint32_t next_char() {
        if (at_ == text_.size()) {
            throw BeyondGrammar("it ends too soon");
        }
        const auto parsed = common_parse_utf8_codepoint(text_, at_);
        at_ += std::max<size_t>(parsed.bytes_consumed, 1);
        return parsed.codepoint;
    }

    Rest before(const Piece & piece, Rest rest) {
        r_.budget.spend(4);
        if (piece.before) {
            return piece.before(rest);
        }
        const Id later = r_.sequence({ piece.plain, rest.later });
        if (rest.at_start == rest.later || !r_.matches(piece.plain, "")) {
            return { later, later };
        }
        return { r_.any_of({ rest.at_start, r_.sequence({ r_.all_of({ piece.plain, r_.any_text(1) }), rest.later }) }), later };
    }

    Rest either(Rest one, Rest other) { return { r_.any_of({ one.at_start, other.at_start }), r_.any_of({ one.later, other.later }) }; }

    Rest both(Rest one, Rest other) { return { r_.all_of({ one.at_start, other.at_start }), r_.all_of({ one.later, other.later }) }; }

    // Empty unless every piece is plain.
    static std::optional<std::vector<Id>> plain_ids(const std::vector<Piece> & pieces) {
        std::vector<Id> ids;
        for (const Piece & piece : pieces) {
            if (piece.before) {
                return std::nullopt;
            }
            ids.push_back(piece.plain);
        }
        return ids;
    }

    Piece alternatives() {
        std::vector<Piece> branches;
        do {
            branches.push_back(branch());
        } while (takes("|"));
        if (const auto ids = plain_ids(branches)) {
            return { r_.any_of(*ids) };
        }
        return { 0, [this, branches = std::move(branches)](Rest rest) {
            Rest found = { r_.any_of({}), r_.any_of({}) };
            for (const Piece & each : branches) {
                found = either(found, before(each, rest));
            }
            return found;
        } };
    }

    Piece branch() {
        std::vector<Piece> pieces;
        while (at_ < text_.size() && !sees("|") && !sees(")")) {
            r_.budget.spend(10);
            pieces.push_back(repeated(atom()));
        }
        if (const auto ids = plain_ids(pieces)) {
            return { r_.sequence(*ids) };
        }
        return { 0, [this, pieces = std::move(pieces)](Rest rest) {
            for (auto piece = pieces.rbegin(); piece != pieces.rend(); ++piece) {
                rest = before(*piece, rest);
            }
            return rest;
        } };
    }

    Piece enclosed() {
        if (++depth_ > MAX_DEPTH) {
            throw BeyondGrammar("it is nested too deeply");
        }
        Piece inner = alternatives();
        --depth_;
        if (!takes(")")) {
            throw BeyondGrammar("it has an unmatched (");
        }
        return inner;
    }

    Piece group() {
        if (const bool refuses = sees("?!"); takes("?!") || takes("?=")) {
            widest_ = widest_ != refuses;
            Rest ahead = before(enclosed(), { r_.any_text(), r_.any_text() });
            widest_ = widest_ != refuses;
            if (refuses) {
                ahead = { r_.negate(ahead.at_start), r_.negate(ahead.later) };
            }
            return { 0, [this, ahead](Rest rest) { return both(ahead, rest); } };
        }
        if (!sees("?<=") && !sees("?<!") && (takes("?<") || takes("?P<"))) {
            while (next_char() != '>') {}
        } else if (!takes("?:") && sees("?")) {
            throw BeyondGrammar("it has a flag or a lookbehind");
        }
        return enclosed();
    }

    Piece atom() {
        if (takes("^") || takes("\\A")) {
            return { 0, [this](Rest rest) { return Rest{ rest.at_start, r_.any_of({}) }; } };
        }
        if (takes("$") || takes("\\Z") || takes("\\z")) { // some engines find the end before a last newline too
            const Id end = r_.repeat(r_.literal("\n"), 0, widest_ ? 1 : 0);
            return { 0, [this, end](Rest rest) { return both({ end, end }, rest); } };
        }
        switch (const uint32_t c = next_char()) {
            case '(':  return group();
            case '[':  return { r_.chars(bracketed()) };
            case '.':  return { r_.chars(other_chars(widest_ ? CharRanges{ { '\n', '\n' } } : CharRanges{ { '\n', '\n' }, { '\r', '\r' }, { 0x2028, 0x2029 } })) };
            case '\\': return { r_.chars(in_any_case(escaped(widest_), widest_)) };
            case '*':
            case '+':
            case '?':  throw BeyondGrammar("it repeats nothing");
            default:   return { r_.chars(in_any_case({ { c, c } }, widest_)) };
        }
    }

    int number(int if_absent) {
        int value = sees_digit() ? 0 : if_absent;
        while (sees_digit()) {
            value = std::min(value * 10 + (text_[at_++] - '0'), 100000000);
        }
        return value;
    }

    Piece repeated(Piece inner) {
        int least = 0, most = UNBOUNDED;
        if (takes("+")) {
            least = 1;
        } else if (takes("?")) {
            most = 1;
        } else if (const size_t start = at_; !sees("{}") && takes("{")) {
            least = number(0);
            most = takes(",") ? number(UNBOUNDED) : least;
            if (!takes("}")) { // then the brace is a character
                at_ = start;
                return inner;
            }
        } else if (!takes("*")) {
            return inner;
        }
        if (most != UNBOUNDED && most < least) {
            throw BeyondGrammar("its counts are out of order");
        }
        takes("?"); // a lazy repeat matches the same texts
        if (!inner.before) {
            return { r_.repeat(inner.plain, least, most) };
        }
        if (most == UNBOUNDED || most > MAX_UNROLLED) {
            throw BeyondGrammar("it repeats an anchor or a lookahead");
        }
        return { 0, [this, inner = std::move(inner), least, most](Rest rest) {
            Rest found = rest;
            for (int count = most; count > 0; --count) {
                found = count > least ? either(before(inner, found), rest) : before(inner, found);
            }
            return found;
        } };
    }

    CharRanges in_any_case(const CharRanges & ranges, bool widest) const {
        if (!ignores_case_) {
            return ranges;
        }
        CharRanges found = ranges;
        for (const auto & [first, last] : ranges) {
            for (uint32_t c = std::max<uint32_t>(first, 'A'); c <= std::min<uint32_t>(last, 'z'); ++c) {
                if ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') {
                    found.push_back({ c ^ 0x20, c ^ 0x20 });
                }
            }
            if (widest && last >= 0x80) {
                found.push_back(NOT_ASCII[0]);
            }
        }
        if (widest) { // other cases of i, s and k
            found.insert(found.end(), { { 0x130, 0x131 }, { 0x17F, 0x17F }, { 0x212A, 0x212A } });
        }
        return found;
    }

    CharRanges bracketed() {
        const bool negated = takes("^"), widest = widest_ != negated;
        const auto is_one = [](const CharRanges & found) { return found.size() == 1 && found[0].first == found[0].second; };
        const auto member = [&]() -> CharRanges {
            if (sees("[:") && at_ + 2 < text_.size() && std::islower(static_cast<unsigned char>(text_[at_ + 2]))) {
                throw BeyondGrammar("it has a POSIX class");
            }
            r_.budget.spend(10);
            const uint32_t c = next_char();
            return c == '\\' ? escaped(widest) : CharRanges{ { c, c } };
        };
        if (sees("]")) {
            throw BeyondGrammar("it has a class that starts with ], which regex engines read differently");
        }
        CharRanges ranges;
        while (!takes("]")) {
            CharRanges found = member();
            if (is_one(found) && !sees("-]") && takes("-")) {
                const CharRanges last = member();
                if (!is_one(last)) {
                    ranges.insert(ranges.end(), last.begin(), last.end());
                    ranges.push_back({ '-', '-' });
                } else if ((found[0].second = last[0].first) < found[0].first) {
                    throw BeyondGrammar("it has a range that is out of order");
                }
            }
            ranges.insert(ranges.end(), found.begin(), found.end());
        }
        return negated ? other_chars(in_any_case(ranges, widest)) : in_any_case(ranges, widest);
    }

    CharRanges escaped(bool widest) {
        uint32_t c = next_char();
        if (const auto known = CLASSES.find(c | 0x20); known != CLASSES.end()) {
            const bool opposite = c != known->first;
            CharRanges ranges = known->second;
            if (opposite != widest) {
                ranges.insert(ranges.end(), DISPUTED.at(known->first).begin(), DISPUTED.at(known->first).end());
            }
            return opposite ? other_chars(ranges) : ranges;
        }
        if (c == 'x' || c == 'u') {
            const size_t n_digits = c == 'x' ? 2 : 4;
            const std::string digits = text_.substr(at_, n_digits);
            if (digits.size() < n_digits || digits.find_first_not_of("0123456789abcdefABCDEF") != std::string::npos) {
                throw BeyondGrammar("it has an escape without its hexadecimal digits");
            }
            at_ += n_digits;
            c = uint32_t(std::stoul(digits, nullptr, 16));
        } else if (CONTROLS.count(c) && !(c == '0' && sees_digit())) {
            c = CONTROLS.at(c);
        } else if (c < 0x80 && std::isalnum(int(c))) {
            throw BeyondGrammar(std::string("it has \\") + char(c));
        }
        return { { c, c } };
    }

    Regexes & r_;
    const std::string & text_;
    bool widest_, ignores_case_ = false;
    size_t at_ = 0;
    int depth_ = 0;
};

} // namespace

Regexes::Id parse_pattern(Regexes & regexes, const std::string & pattern, bool widest) {
    regexes.budget.spend(4 + pattern.size() / 16);
    const auto known = regexes.parsed.find({ pattern, widest });
    if (known != regexes.parsed.end()) {
        return known->second;
    }
    const Id found = Parser(regexes, pattern, widest).whole();
    return regexes.parsed[{ pattern, widest }] = found;
}

} // namespace lh
