// llama.cpp's sampler, in llama-cpp-python's order, so that a seed gives the text it gave there.
#include "bridge/chat.hpp"
#include "failure.hpp"
#include "llamahybrid.h"
#include "sampling.h"

#include <cmath>

namespace {

constexpr int MIROSTAT_ESTIMATION_TOKENS = 100;

void constrain(common_params_sampling & params, const common_chat_session & session, const llama_vocab * vocab) {
    session.apply_sampling(params);
    // With these, a tool call that the model only thinks about does not start the grammar.
    params.reasoning_budget_start = common_tokenize(vocab, session.thinking_start_tag(), false, true);
    for (const std::string & tag : session.thinking_end_tags()) {
        params.reasoning_budget_end.push_back(common_tokenize(vocab, tag, false, true));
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

common_sampler * new_sampler(const llama_model * model, const common_json & settings, const lh_chat * chat) {
    const llama_vocab * vocab = llama_model_get_vocab(model);
    common_params_sampling params;
    params.no_perf = true;
    params.samplers = { COMMON_SAMPLER_TYPE_PENALTIES };
    params.penalty_last_n = settings.at("last_n").get<int>();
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
    return sampler.release();
}

} // namespace

common_sampler * lh_new_sampler(const llama_model * model, const char * settings, const lh_chat * chat) {
    common_sampler * sampler = nullptr;
    lh::logging_failure([&] { sampler = new_sampler(model, common_json::parse(settings), chat); });
    return sampler;
}

void lh_free_sampler(common_sampler * sampler) {
    common_sampler_free(sampler);
}

int32_t lh_sample(common_sampler * sampler, llama_context * ctx, int row, bool greedy) {
    llama_token token = LLAMA_TOKEN_NULL;
    const bool drawn = lh::logging_failure([&] {
        // A greedy choice that the grammar allows needs no check of the other tokens.
        token = common_sampler_sample(sampler, ctx, row, /* grammar_first */ !greedy);
        const llama_token_data_array * candidates = common_sampler_get_candidates(sampler, false);
        if (!(candidates->data[candidates->selected].logit > -INFINITY)) {
            throw std::runtime_error("the grammar, the biases and the model's logits leave no token");
        }
        common_sampler_accept(sampler, token, true);
    });
    return drawn ? token : LLAMA_TOKEN_NULL;
}
