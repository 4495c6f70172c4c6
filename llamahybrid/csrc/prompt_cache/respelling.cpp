#include "prompt_cache/respelling.hpp"

#include "llama-vocab.h"

#include <optional>

namespace lh {

namespace {

constexpr int MERGING_TOKENS = 4;

// A marker or an image: no other tokens stand for it.
bool is_special(const llama_vocab * vocab, Token token) {
    return token < 0 || vocab->is_eog(token) || (vocab->token_get_attr(token) & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED));
}

// The reply's tokens from its anchor up to `reply_end` stand for the prompt's up to `prompt_end`. All count from the block's start.
struct Match {
    const Piece * reply;
    size_t reply_end, prompt_end;
};

Match same_text(const llama_vocab * vocab, const Piece & reply, const Token * prompt, size_t n_prompt, size_t anchor) {
    Match match = { &reply, anchor, anchor };
    std::string written, rendered; // since they were last in step
    for (size_t in_reply = anchor, in_prompt = anchor;;) {
        if (written.size() == rendered.size()) {
            while (in_reply < reply.tokens.size() && in_prompt < n_prompt && reply.tokens[in_reply] == prompt[in_prompt]) {
                ++in_reply, ++in_prompt;
            }
            match = { &reply, in_reply, in_prompt };
            written = rendered = "";
        }
        const bool is_behind = written.size() <= rendered.size();
        if (is_behind ? in_reply == reply.tokens.size() : in_prompt == n_prompt) {
            return match;
        }
        const Token token = is_behind ? reply.tokens[in_reply++] : prompt[in_prompt++];
        if (is_special(vocab, token) || vocab->token_to_piece(token).empty()) {
            return match;
        }
        (is_behind ? written : rendered) += vocab->token_to_piece(token);
        const size_t n_common = std::min(written.size(), rendered.size());
        if (written.compare(0, n_common, rendered, 0, n_common) != 0) {
            return match;
        }
    }
}

// As where a tool call's JSON comes back with other spaces, or its keys in another order.
std::optional<Match> same_message(const llama_vocab * vocab, const Piece & reply, const Token * prompt, size_t n_prompt, size_t anchor,
                                  const lh_reply_parser & parser) {
    const Token * first = prompt + anchor;
    const Token * last = std::find_if(first, prompt + n_prompt, [&](Token token) { return token < 0 || vocab->is_eog(token); });
    if (!vocab->is_eog(reply.tokens.back()) || last == prompt + n_prompt || *last < 0) {
        return std::nullopt;
    }
    const int n_written = int(reply.tokens.size() - 1 - anchor);
    const bool same = parser.says_the_same(parser.user, reply.tokens.data() + anchor, n_written, reply.n_prompt - int(anchor), first, int(last - first));
    return same ? std::optional(Match{ &reply, reply.tokens.size() - 1, size_t(last - prompt) }) : std::nullopt;
}

} // namespace

int reply_anchor(const llama_vocab * vocab, const Token * prompt, int n_prompt) {
    int anchor = n_prompt;
    while (anchor > std::max(0, n_prompt - MERGING_TOKENS) && !is_special(vocab, prompt[anchor - 1])) {
        --anchor;
    }
    return anchor;
}

void respell(const llama_vocab * vocab, Tokens & prompt, int start, std::vector<const Piece *> replies, const lh_reply_parser * parser) {
    const auto anchor_of = [&](const Piece * reply) { return size_t(reply_anchor(vocab, reply->tokens.data(), reply->n_prompt)); };
    std::stable_sort(replies.begin(), replies.end(), [&](const Piece * a, const Piece * b) { return anchor_of(a) < anchor_of(b); });
    for (auto each = replies.begin(); each != replies.end();) {
        const size_t anchor = anchor_of(*each), n_left = prompt.size() - start;
        const Token * text = prompt.data() + start;
        Match best = { *each, anchor, anchor };
        for (; each != replies.end() && anchor_of(*each) == anchor; ++each) { // one prompt may have had several replies
            const Piece & reply = **each;
            if (size_t(reply.n_shared(text, n_left)) < anchor) {
                continue;
            }
            Match match = same_text(vocab, reply, text, n_left, anchor);
            if (parser && match.reply_end < reply.tokens.size()) {
                match = same_message(vocab, reply, text, n_left, anchor, *parser).value_or(match);
            }
            best = match.prompt_end > best.prompt_end ? match : best;
        }
        const auto place = prompt.erase(prompt.begin() + start + anchor, prompt.begin() + start + best.prompt_end);
        if (best.reply_end > anchor) {
            prompt.insert(place, best.reply->tokens.begin() + anchor, best.reply->tokens.begin() + best.reply_end);
        }
    }
}

} // namespace lh
