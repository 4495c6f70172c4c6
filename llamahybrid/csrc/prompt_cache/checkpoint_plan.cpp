#include "prompt_cache/checkpoint_plan.hpp"

#include "llama.h"
#include "llamahybrid.h"

#include <climits>
#include <cstdlib>

namespace lh {

namespace {

constexpr int SHARED = 2;                             // uses of a place where conversations part
constexpr int LONGEST_HEADER = 64, USUAL_HEADER = 8;  // the tokens that open the reply, which the next prompt may lack
constexpr int TURN_SPACING = 64, MOST_TURNS = 8;      // in a history that comes all at once
constexpr int LEAST_DOCUMENT = 256;                   // tokens, in a first message that may come again with another question
constexpr int INTERVAL = 2048, MOST_INTERVALS = 16;

// Every chat format closes a turn with the token that ends a reply or, failing that, with some control token.
std::vector<int> ends_of_turns(const llama_vocab * vocab, const Token * prompt, int n_tokens) {
    std::vector<int> after_end, after_control;
    const bool has_text = llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE;
    const auto is_control = [&](int at) { return at < n_tokens && prompt[at] >= 0 && llama_vocab_is_control(vocab, prompt[at]); };
    for (int at = LEAST_GAIN; has_text && at < n_tokens; ++at) {
        if (prompt[at] >= 0 && llama_vocab_is_eog(vocab, prompt[at])) {
            after_end.push_back(!is_control(at + 1) && is_control(at + 2) ? at + 2 : at + 1); // with its newline
        } else if (is_control(at)) {
            after_control.push_back(at + 1);
        }
    }
    return after_end.empty() ? after_control : after_end;
}

} // namespace

CheckpointPlan::CheckpointPlan(const llama_vocab * vocab, const Token * prompt, int n_tokens, int n_reused, int newest, int fork, int n_batch) {
    const auto add = [&](int position, int spacing, int n_uses) {
        position = text_boundary(prompt, position);
        if (position >= n_reused && position < n_reused + LEAST_GAIN) { // which cuts no batch
            position = n_reused;
        }
        const auto is_near = [&](const auto & other) { return std::abs(other.first - position) < spacing; };
        if (position >= std::max(n_reused, newest + spacing) && position < n_tokens && std::none_of(uses_.begin(), uses_.end(), is_near)) {
            uses_[position] = n_uses;
        }
    };

    std::vector<int> turns = ends_of_turns(vocab, prompt, n_tokens);
    int header = n_tokens - USUAL_HEADER;
    if (!turns.empty() && turns.back() >= n_tokens - LONGEST_HEADER) {
        header = std::min(turns.back(), n_tokens - 1);
        turns.pop_back();
    }
    if (fork > n_reused && fork < header) {
        add(fork, LEAST_GAIN, SHARED);
    }
    if (!turns.empty()) {
        add(turns.front(), LEAST_GAIN, SHARED); // after the system prompt and the tools
    }
    add(header, LEAST_GAIN, 0);
    if (!turns.empty()) {
        add(turns.back(), LEAST_GAIN, 0);
    }
    const int n_new = n_tokens - n_reused;
    for (auto turn = turns.rbegin(); turn != turns.rend() && *turn >= n_reused; ++turn) {
        add(*turn, std::max(TURN_SPACING, n_new / MOST_TURNS), 0);
    }
    const int n_message = header - std::max(n_reused, turns.empty() ? 0 : turns.back());
    if (turns.size() <= 1 && n_message >= LEAST_DOCUMENT) { // before a short question, and before a long one
        add(header - std::min(n_message / 8, 256), LEAST_GAIN, 0);
        add(header - std::min(n_message / 3, 1024), LEAST_GAIN, 0);
    }
    const int interval = (std::max(INTERVAL, n_new / MOST_INTERVALS) + n_batch - 1) / n_batch * n_batch;
    for (int at = n_reused; at < n_tokens;) {
        const int planned = std::min(next(at), n_tokens);
        at = at + interval + LH_OFFLOAD_BATCH < planned ? at + interval : planned;
        add(at, LEAST_GAIN, 0);
    }
}

void CheckpointPlan::add_fork(int position) {
    uses_.erase(uses_.upper_bound(position - LEAST_GAIN), uses_.lower_bound(position));
    uses_[position] = SHARED;
}

int CheckpointPlan::next(int position) const {
    const auto found = uses_.upper_bound(position);
    return found == uses_.end() ? INT_MAX : found->first;
}

int CheckpointPlan::expected_uses(int position) const {
    const auto found = uses_.find(position);
    return found == uses_.end() ? -1 : found->second;
}

} // namespace lh
