#include "prompt_cache/prompt_cache.hpp"

#include "base/failure.hpp"
#include "llama-context.h"
#include "options/options.hpp"
#include "prompt_cache/origin.hpp"
#include "prompt_cache/waking.hpp"

struct lh_prompt_cache : lh::PromptCache {
    using PromptCache::PromptCache;

    lh::Tokens respelled_tokens; // behind the latest answer
};

lh_prompt_cache * lh_new_prompt_cache(llama_context * ctx, llama_context * drafter, const char * folder, const char * weights) {
    lh_prompt_cache * cache = nullptr;
    lh::logging_failure([&] { cache = new lh_prompt_cache(ctx, drafter, lh::options_of(*llama_get_model(ctx)), folder, weights); });
    return cache;
}

void lh_free_prompt_cache(lh_prompt_cache * cache) {
    delete cache;
}

void lh_take_prompts_from(lh_prompt_cache * cache, lh_prompt_cache * older) {
    cache->take_ram_from(*older);
}

bool lh_keeps_drafter(const lh_prompt_cache * cache) {
    return cache->keeps_drafter();
}

size_t lh_prompt_cache_size(const lh_prompt_cache * cache) {
    return cache->ram_size();
}

size_t lh_checkpoint_size(llama_context * ctx) {
    return llama_get_memory(ctx) ? lh::ContextMemory(ctx).checkpoint_size() : 0;
}

uint64_t lh_hash_adapters(const llama_context * ctx, llama_adapter_lora * const * loras, const float * scales, int n_loras) {
    std::vector<std::pair<llama_adapter_lora *, float>> scaled;
    for (int i = 0; i < n_loras; ++i) {
        scaled.emplace_back(loras[i], scales[i]);
    }
    if (n_loras < 0) {
        scaled.assign(ctx->get_loras().begin(), ctx->get_loras().end());
    }
    return lh::hash_adapters(ctx, scaled);
}

lh_sequence lh_respell_replies(lh_prompt_cache * cache, const lh_sequence * prompt, const lh_reply_parser * parser) {
    if (!lh::logging_failure([&] { cache->respelled_tokens = cache->respelled(*prompt, parser); })) {
        return *prompt;
    }
    return { prompt->id, cache->respelled_tokens.data(), int(cache->respelled_tokens.size()), prompt->adapters };
}

int lh_begin_prompt(lh_prompt_cache * cache, const lh_sequence * held, const lh_sequence * prompt, int most, const lh_sequence * others, int n_others) {
    int n_reused = -1;
    lh::logging_failure([&] { n_reused = cache->begin(*held, *prompt, most, { others, others + n_others }); });
    return n_reused;
}

int lh_rewind(lh_prompt_cache * cache, const lh_sequence * text) {
    int n_reused = -1;
    lh::logging_failure([&] { n_reused = cache->rewind(*text); });
    return n_reused;
}

int lh_next_checkpoint(lh_prompt_cache * cache, int32_t sequence, int position) {
    return cache->next_checkpoint(sequence, position);
}

void lh_expect_fork(lh_prompt_cache * cache, int32_t sequence, int position) {
    cache->expect_fork(sequence, position);
}

bool lh_prefilled(lh_prompt_cache * cache, const lh_sequence * held) {
    return lh::logging_failure([&] { cache->prefilled(*held); });
}

bool lh_replied(lh_prompt_cache * cache, const lh_sequence * text, int n_prompt) {
    return lh::logging_failure([&] { cache->replied(*text, n_prompt); });
}

bool lh_store_sequence(lh_prompt_cache * cache, const lh_sequence * held) {
    return lh::logging_failure([&] { cache->store(*held); });
}

bool lh_flush_sequence(lh_prompt_cache * cache, const lh_sequence * held) {
    return lh::logging_failure([&] { cache->flush(*held); });
}

void lh_clear_prompt_cache(lh_prompt_cache * cache) {
    cache->clear();
}

lh_checkpoint lh_newest_checkpoint(lh_prompt_cache * cache, const lh_sequence * text) {
    const lh::Piece found = cache->newest_checkpoint(*text);
    return { found.end(), found.payload ? found.payload->data() : nullptr, found.payload_size };
}

bool lh_add_checkpoint(lh_prompt_cache * cache, const lh_sequence * text, const uint8_t * state, size_t size) {
    return lh::logging_failure([&] { cache->add_checkpoint(*text, { state, state + size }, false, 0); });
}
