// Python's sampler, behind C functions: llama.cpp's chain of samplers, with a chat's or a caller's grammar.
#include "base/failure.hpp"
#include "bridge/chat.hpp"
#include "llamahybrid.h"
#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <queue>

struct lh_sampler {
    common_sampler_ptr steps;
    bool greedy;
    size_t n_contenders; // the choice is among this many of the highest logits; 0 if any may win
    std::vector<llama_token_data> shortlist;
};

namespace {

constexpr int MIROSTAT_ESTIMATION_TOKENS = 100;
constexpr int64_t MAX_CONTENDERS = 1024;

void constrain(common_params_sampling & params, const common_chat_session & session, const llama_vocab * vocab) {
    session.apply_sampling(params);
    // With these, a tool call that the model only thinks about does not start the grammar.
    params.reasoning_budget_start = common_tokenize(vocab, session.thinking_start_tag(), false, true);
    for (const std::string & tag : session.thinking_end_tags()) {
        params.reasoning_budget_end.push_back(common_tokenize(vocab, tag, false, true));
    }
    if (!params.reasoning_budget_end.empty()) {
        params.reasoning_budget_forced = params.reasoning_budget_end.front();
    }
}

std::vector<llama_sampler *> choosing_steps(const common_json & settings, int n_vocab) {
    const auto number = [&](const char * name) { return float(settings.at(name).get<double>()); };
    const auto seed = uint32_t(settings.at("seed").get<int64_t>());
    if (number("temperature") <= 0) {
        return { number("temperature") == 0 ? llama_sampler_init_greedy() : llama_sampler_init_dist(seed) };
    }
    if (number("mirostat_mode") == 1) {
        return { llama_sampler_init_mirostat(n_vocab, seed, number("mirostat_tau"), number("mirostat_eta"), MIROSTAT_ESTIMATION_TOKENS) };
    }
    if (number("mirostat_mode") == 2) {
        return { llama_sampler_init_mirostat_v2(seed, number("mirostat_tau"), number("mirostat_eta")) };
    }
    return { llama_sampler_init_top_k(int(std::clamp(number("top_k"), 0.0f, float(n_vocab)))),
             llama_sampler_init_typical(number("typical_p"), 1),
             llama_sampler_init_top_p(number("top_p"), 1),
             llama_sampler_init_min_p(number("min_p"), 1),
             llama_sampler_init_temp(number("temperature")),
             llama_sampler_init_dist(seed) };
}

// Top-k keeps k tokens, and each token that a penalty or a ban lowers can let one more in.
size_t count_contenders(const common_params_sampling & params, const common_json & settings, const llama_vocab * vocab) {
    const auto number = [&](const char * name) { return settings.at(name).get<double>(); };
    const bool uses_top_k = number("temperature") > 0 && number("mirostat_mode") == 0;
    const double n_kept = number("temperature") == 0 ? 1 : uses_top_k ? number("top_k") : 0;
    const bool may_raise = params.penalty_repeat < 1 || params.penalty_freq < 0 || params.penalty_present < 0 ||
        std::any_of(params.logit_bias.begin(), params.logit_bias.end(), [](const llama_logit_bias & each) { return each.bias > 0; });
    if (n_kept < 1 || may_raise || params.penalty_last_n < 0 || params.reasoning_budget_tokens >= 0 || !common_grammar_value(params.grammar).empty()) {
        return 0;
    }
    const bool penalises = params.penalty_repeat > 1 || params.penalty_freq > 0 || params.penalty_present > 0;
    int32_t n_suppressed = 0;
    llama_vocab_get_suppress_tokens(vocab, &n_suppressed);
    if (n_suppressed && !params.logit_bias.empty()) { // in a short list, a token gets only its first bias
        return 0;
    }
    const double count = n_kept + (penalises ? params.penalty_last_n : 0) + double(params.logit_bias.size()) + n_suppressed;
    return count <= MAX_CONTENDERS ? size_t(count) : 0;
}

// At least the `count` highest logits, in the vocabulary's order.
void fill_shortlist(const float * logits, int n_vocab, size_t count, std::vector<llama_token_data> & shortlist) {
    std::priority_queue<float, std::vector<float>, std::greater<>> highest({}, std::vector<float>(count, -INFINITY));
    float bar = -INFINITY;
    shortlist.clear();
    for (llama_token token = 0; token < n_vocab; ++token) {
        if (logits[token] > bar) {
            shortlist.push_back({ token, logits[token], 0 });
            highest.pop();
            highest.push(logits[token]);
            bar = highest.top();
        }
    }
}

// Null if there is no token to choose.
const llama_token_data * choose(lh_sampler & sampler, llama_context * ctx, int row) {
    const float * logits = llama_get_logits_ith(ctx, row);
    if (!logits) {
        throw std::runtime_error("this model gives no logits");
    }
    llama_token_data_array candidates;
    if (sampler.n_contenders) { // spares each step a pass over the whole vocabulary
        const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));
        fill_shortlist(logits, n_vocab, sampler.n_contenders, sampler.shortlist);
        if (sampler.shortlist.empty()) {
            return nullptr;
        }
        candidates = { sampler.shortlist.data(), sampler.shortlist.size(), -1, false };
        llama_sampler_apply(common_sampler_get(sampler.steps.get()), &candidates);
    } else {
        // A greedy choice that the grammar allows needs no check of the other tokens.
        common_sampler_sample(sampler.steps.get(), ctx, row, /* grammar_first */ !sampler.greedy);
        candidates = *common_sampler_get_candidates(sampler.steps.get(), false);
    }
    const llama_token_data * chosen = candidates.data + candidates.selected;
    return chosen->logit > -INFINITY ? chosen : nullptr;
}

lh_sampler * new_sampler(const llama_model * model, const common_json & settings, const lh_chat * chat) {
    const llama_vocab * vocab = llama_model_get_vocab(model);
    common_params_sampling params;
    params.no_perf = true;
    params.samplers = { COMMON_SAMPLER_TYPE_PENALTIES };
    params.penalty_last_n = settings.at("last_n").get<int>();
    params.reasoning_budget_tokens = settings.at("thinking_budget_tokens").get<int>();
    params.penalty_repeat = float(settings.at("repeat_penalty").get<double>());
    params.penalty_freq = float(settings.at("frequency_penalty").get<double>());
    params.penalty_present = float(settings.at("presence_penalty").get<double>());
    for (const common_json & bias : settings.at("logit_bias")) {
        params.logit_bias.push_back({ bias.at(size_t(0)).get<int>(), float(bias.at(1).get<double>()) });
    }
    if (const auto grammar = settings.at("grammar").get<std::string>(); !grammar.empty()) {
        params.grammar = { COMMON_GRAMMAR_TYPE_USER, grammar };
    } else if (chat) {
        constrain(params, chat->session, vocab);
    }

    common_sampler_ptr sampler(common_sampler_init(model, params));
    llama_sampler * chain = common_sampler_get(sampler.get());
    llama_sampler_free(llama_sampler_chain_remove(chain, llama_sampler_chain_n(chain) - 1)); // its own way to choose
    for (llama_sampler * step : choosing_steps(settings, llama_vocab_n_tokens(vocab))) {
        llama_sampler_chain_add(chain, step);
    }
    return new lh_sampler{ std::move(sampler), settings.at("temperature").get<double>() == 0, count_contenders(params, settings, vocab), {} };
}

} // namespace

lh_sampler * lh_new_sampler(const llama_model * model, const char * settings, const lh_chat * chat) {
    lh_sampler * sampler = nullptr;
    lh::logging_failure([&] { sampler = new_sampler(model, common_json::parse(settings), chat); });
    return sampler;
}

void lh_free_sampler(lh_sampler * sampler) {
    delete sampler;
}

int32_t lh_sample(lh_sampler * sampler, llama_context * ctx, int row) {
    llama_token token = LLAMA_TOKEN_NULL;
    const bool drawn = lh::logging_failure([&] {
        const llama_token_data * chosen = choose(*sampler, ctx, row);
        if (!chosen) {
            throw std::runtime_error("the grammar, the biases and the model's logits leave no token");
        }
        token = chosen->id;
        common_sampler_accept(sampler->steps.get(), token, true);
    });
    return drawn ? token : LLAMA_TOKEN_NULL;
}
