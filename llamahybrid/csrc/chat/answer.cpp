#include "chat/answer.hpp"

#include "chat-peg-parser.h"

#include <algorithm>
#include <limits>

namespace lh {
namespace {

using Tags = common_chat_peg_builder;

constexpr size_t NONE = std::string::npos;
constexpr const char * BLANKS = " \t\r\n";

// A token for each byte, as the parser wants them. It tells only its own tokens apart.
std::vector<llama_token> tokens_in(const std::string & text, const std::map<std::string, llama_token> & known) {
    std::vector<llama_token> tokens(text.size(), std::numeric_limits<llama_token>::max());
    for (const auto & [piece, token] : known) {
        for (size_t at = text.find(piece); at != NONE; at = text.find(piece, at + 1)) {
            std::fill_n(&tokens[at], piece.size(), LLAMA_TOKEN_NULL);
            tokens[at] = token;
        }
    }
    return tokens;
}

bool opens_call(const common_peg_arena & parser, const common_peg_ast_node & node) {
    if (node.rule.empty()) {
        return node.tag == Tags::TOOL || node.tag == Tags::TOOL_OPEN;
    }
    return std::get<common_peg_rule_parser>(parser.get(parser.get_rule(node.rule))).trigger;
}

} // namespace

AnswerFinder::AnswerFinder(const common_chat_session & session) :
    generation_prompt_(session.generation_prompt()), opening_(session.thinking_start_tag()), closings_(session.thinking_end_tags()),
    own_stops_(session.additional_stops()) {
    const size_t opened = opening_.empty() ? NONE : generation_prompt_.rfind(opening_);
    opened_by_prompt_ = opened != NONE && !closings_.empty() && end_of_reasoning(generation_prompt_, opened) == NONE;

    const common_peg_arena & parser = session.parser();
    for (common_peg_parser_id id = 0; id < parser.size(); ++id) {
        if (const auto * token = std::get_if<common_peg_token_parser>(&parser.get(id))) {
            parsers_tokens_[token->piece] = token->token;
        } else if (const auto * tagged = std::get_if<common_peg_tag_parser>(&parser.get(id)); tagged && tagged->tag == Tags::TOOL_NAME && !parser_) {
            parser_ = std::make_shared<const common_peg_arena>(parser);
        }
    }
}

bool AnswerFinder::is_in_answer(const std::string & text, size_t position) const {
    return position >= answer_start(text) && position < calls_start(text);
}

bool AnswerFinder::may_stop(const std::string & stop, const std::string & text, size_t position) const {
    return std::count(own_stops_.begin(), own_stops_.end(), stop) || is_in_answer(text, position);
}

size_t AnswerFinder::end_of_reasoning(const std::string & text, size_t from) const {
    size_t end = NONE;
    for (const std::string & closing : closings_) {
        const size_t found = text.find(closing, from);
        end = found == NONE ? end : std::min(end, found + closing.size());
    }
    return end;
}

// The text's size if the answer has not begun.
size_t AnswerFinder::answer_start(const std::string & text) const {
    const size_t first = std::min(text.find_first_not_of(BLANKS), text.size());
    if (!opened_by_prompt_ && (opening_.empty() || closings_.empty() || text.compare(first, opening_.size(), opening_) != 0)) {
        return 0;
    }
    return std::min(text.find_first_not_of(BLANKS, end_of_reasoning(text, 0)), text.size());
}

// NONE if no call has begun.
size_t AnswerFinder::calls_start(const std::string & text) const {
    if (!parser_ || known_calls_start_ != NONE) {
        return known_calls_start_;
    }
    const std::string input = generation_prompt_ + text;
    common_peg_parse_context context(input, tokens_in(input, parsers_tokens_), COMMON_PEG_PARSE_FLAG_LENIENT | COMMON_PEG_PARSE_FLAG_COMPLETE);
    size_t start = NONE;
    try {
        context.ast.visit(parser_->parse(context), [&](const common_peg_ast_node & node) {
            if (start == NONE && opens_call(*parser_, node)) {
                start = node.start - std::min(node.start, generation_prompt_.size());
            }
            if (node.tag == Tags::TOOL_NAME) {
                known_calls_start_ = start;
            }
        });
    } catch (const common_peg_recursion_error &) {
        return NONE; // the reply's own parser reports it
    }
    return start;
}

} // namespace lh
