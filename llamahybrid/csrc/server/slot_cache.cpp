#include "server/slot_cache.hpp"

#include "chat/reply_parser.hpp"
#include "flags/flags.hpp"
#include "prompt_cache/piece.hpp"
#include "prompt_cache/waking.hpp"
#include "server/cached_text.hpp"
#include "server/drafter_memory.hpp"
#include "server/prompt_origin.hpp"
#include "server/shared_context.hpp"
#include "speculative.h"

#include <climits>
#include <random>
#include <utility>

namespace lh {
namespace {

constexpr size_t MOST_FORKS = 8, MOST_SAVED_CHECKPOINTS = 4;
constexpr int CONTINUES_RESTORED = 64; // tokens in common

// Any other task's cells depend on more than its tokens, or are never needed again.
bool is_cached(const server_task & task) {
    return task.params.cache_prompt && (task.type == SERVER_TASK_TYPE_COMPLETION || task.type == SERVER_TASK_TYPE_INFILL);
}

bool is_prefilling(const SlotView & slot) {
    return slot.task && is_cached(*slot.task) && !slot.task->is_child() && slot.stats.n_gen == 0;
}

int n_common(const llama_tokens & a, const llama_tokens & b) {
    return int(std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin());
}

void empty(const SlotView & slot) {
    slot.memory.seq_rm(slot.id, -1, -1);
    slot.prompt.clear();
}

} // namespace

struct SlotCache::Text {
    int id;
    llama_tokens tokens;
    uint64_t adapters;

    int size() const { return int(tokens.size()); }
    lh_sequence sequence() const { return { id, tokens.data(), size(), adapters }; }
    int n_shared(const Text & other) const { return adapters == other.adapters ? n_common(tokens, other.tokens) : 0; }
    template <typename Function, typename... More> auto pass_to(Function function, lh_prompt_cache * cache, More... more) const {
        const lh_sequence text = sequence();
        return function(cache, &text, more...);
    }
};

bool SlotCache::attach(llama_context * ctx, llama_context * drafter, const common_params & params, std::function<std::vector<SlotView>()> views) {
    params_ = &params;
    views_ = std::move(views);
    held_.assign(size_t(params.n_parallel), {});
    if (!llama_get_memory(ctx)) {
        return true;
    }
    std::string folder = flags_of(params).prompts.folder;
    const std::string versions = versions_of_files(params);
    if (versions != first_versions_.value_or(versions)) {
        SRV_WRN("%s", "the model's files have changed since the server started, so its earlier prompts are not used, and none are kept on disk\n");
        cache_.reset();
        folder.clear();
    }
    first_versions_ = first_versions_.value_or(versions);
    lh_prompt_cache * fresh = lh_new_prompt_cache(ctx, drafter, folder.c_str(), weights_and_settings(params).c_str());
    if (fresh && cache_) {
        lh_take_prompts_from(fresh, cache_.get());
    }
    cache_.reset(fresh, lh_free_prompt_cache);
    ctx_ = fresh ? ctx : nullptr;
    drafter_ = drafter;
    return fresh != nullptr;
}

void SlotCache::detach() {
    for (const SlotView & slot : ctx_ ? views_() : std::vector<SlotView>()) {
        if (params_->sleep_idle_seconds >= 0) {
            store(slot);
        }
        held(slot).pass_to(lh_flush_sequence, cache_.get());
    }
    ctx_ = nullptr;
}

// Its last tokens may still wait in the batch.
SlotCache::Text SlotCache::held(const SlotView & slot) const {
    Text text = { slot.id, text_of(slot.prompt.tokens, held_[slot.id].n_exact), held_[slot.id].adapters };
    const int n_decoded = llama_memory_seq_pos_max(llama_get_memory(ctx_), slot.id) + 1;
    text.tokens.resize(size_t(text_boundary(text.tokens.data(), std::min(text.size(), n_decoded))));
    return text;
}

// An aLoRA leaves the tokens before its invocation as they are, and only those are cached.
uint64_t SlotCache::hash_of(const Adapters & adapters) const {
    std::vector<llama_adapter_lora *> loras;
    std::vector<float> scales;
    for (const common_adapter_lora_info & each : lora_all_alora(adapters) ? Adapters() : adapters) {
        loras.push_back(each.ptr);
        scales.push_back(each.scale);
    }
    return lh_hash_adapters(ctx_, loras.data(), scales.data(), int(loras.size()));
}

SlotCache::Text SlotCache::wanted(int id, const server_tokens & prompt, const Adapters & adapters) const {
    Text text = { id, text_of(prompt, prompt.size()), hash_of(adapters) };
    int longest = 0;
    uint64_t salt = 0;
    for (const Held & each : held_) {
        const int count = n_common(each.restored, text.tokens);
        if (count > longest && count >= std::min(CONTINUES_RESTORED, int(each.restored.size()) / 2)) {
            longest = count;
            salt = each.restored_salt;
        }
    }
    text.adapters += salt;
    return text;
}

int SlotCache::choose_slot(server_task & task, const Adapters & adapters) {
    if (ctx_ && is_cached(task) && task.tokens.validate(ctx_)) {
        respell(task, adapters);
        for (const SlotView & slot : views_()) {
            expect_fork(slot, task, adapters);
        }
    }
    if (task.id_slot != -1) {
        return int(size_t(task.id_slot) % held_.size());
    }
    // The slot whose tokens serve the task most, less those that would have to leave it. Among equals, the longest idle.
    std::optional<std::pair<int64_t, int64_t>> best;
    int chosen = -1;
    for (const SlotView & slot : views_()) {
        const bool fits = !slot.task && !lora_should_clear_cache(slot.prompt.lora, adapters);
        const int64_t n_kept = fits ? int64_t(slot.prompt.tokens.get_common_prefix(task.tokens)) : 0;
        const std::pair<int64_t, int64_t> merit(n_kept - (slot.prompt.n_tokens() - n_kept), -slot.last_used);
        if (!slot.task && (!best || merit > *best)) {
            best = merit;
            chosen = slot.id;
        }
    }
    return chosen;
}

void SlotCache::respell(server_task & task, const Adapters & adapters) {
    if (!task.params.chat) {
        return;
    }
    const Text rendered = wanted(0, task.tokens, adapters);
    const ReplyParser reader = { task.params.chat.get(), llama_model_get_vocab(llama_get_model(ctx_)), {} };
    const lh_reply_parser parser = reader.for_prompt_cache();
    const lh_sequence found = rendered.pass_to(lh_respell_replies, cache_.get(), &parser);
    const llama_tokens written(found.tokens, found.tokens + found.n_tokens);
    if (written == rendered.tokens || rendered.size() != task.tokens.pos_next()) {
        return;
    }
    server_tokens respelled(llama_tokens(), task.tokens.has_mtmd);
    append_text(respelled, written, task.tokens, /* with_pixels */ true);
    task.tokens = std::move(respelled);
    for (server_task & child : task.child_tasks) {
        child.tokens = task.tokens.clone();
    }
}

// Near the end of a prompt there is a checkpoint anyway.
void SlotCache::expect_fork(const SlotView & slot, const server_task & waiting, const Adapters & adapters) {
    std::set<int> & forks = held_[slot.id].forks;
    if (!is_prefilling(slot) || !are_lora_equal(slot.prompt.lora, adapters) || forks.size() >= MOST_FORKS) {
        return;
    }
    const size_t n_shared = slot.task->tokens.get_common_prefix(waiting.tokens);
    if (n_shared >= LEAST_GAIN && n_shared + LEAST_GAIN < slot.task->tokens.size()) {
        const llama_tokens shared = text_of(waiting.tokens, std::min(n_shared, waiting.tokens.size() - 1));
        forks.insert(text_boundary(shared.data(), int(shared.size())));
    }
}

void SlotCache::launch(const SlotView & slot, const server_task & task, const Adapters & adapters) {
    Held & its = held_[slot.id];
    its.forks.clear();
    if (ctx_ && (!is_cached(task) || task.is_child() || lora_should_clear_cache(slot.prompt.lora, adapters))) {
        store(slot);
        if (task.type != SERVER_TASK_TYPE_DECISION) { // which goes on from the slot's tokens by llama.cpp's rules
            empty(slot);
        }
        its.n_exact = 0;
        if (is_cached(task) && task.is_child()) { // it will get its parent's cells
            its.adapters = wanted(slot.id, task.tokens, adapters).adapters;
            its.n_exact = lora_all_alora(adapters) ? 0 : SIZE_MAX;
        }
    }
}

bool SlotCache::waits(const SlotView & slot, bool batch_has_adapters) const {
    if (batch_has_adapters && slot.alora_start >= 0 && (!slot.stats.is_set() || slot.prompt.n_tokens() < slot.alora_start - 1)) {
        return true; // the tokens before its invocation need a batch without them
    }
    if (!ctx_ || !is_prefilling(slot) || slot.stats.is_set()) {
        return false;
    }
    for (const SlotView & other : views_()) {
        if (is_prefilling(other) && other.stats.is_set() && !other.is_swapped && are_lora_equal(other.prompt.lora, slot.prompt.lora)) {
            const size_t n_shared = other.task->tokens.get_common_prefix(slot.task->tokens);
            const int n_decoded = llama_memory_seq_pos_max(llama_get_memory(ctx_), other.id) + 1;
            if (n_shared >= n_tokens_before(other.task->tokens, n_decoded) + LEAST_GAIN) {
                return true; // for the start that they share
            }
        }
    }
    return false;
}

bool SlotCache::begin_prompt(const SlotView & slot) {
    const server_task & task = *slot.task;
    if (!ctx_ || !is_cached(task)) {
        return false;
    }
    const Text had = held(slot), prompt = wanted(slot.id, task.tokens, slot.prompt.lora);
    const size_t n_exact = slot.alora_start < 0 ? SIZE_MAX : size_t(std::max(0, slot.alora_start - 1));
    if (reuses_by_shifting(slot, had, prompt)) {
        prepare_shift(slot, had.n_shared(prompt));
        return false;
    }
    make_room(slot);

    std::vector<Text> others;
    for (const SlotView & other : views_()) {
        if (other.id != slot.id && other.prompt.n_tokens() > 0) {
            others.push_back(held(other));
        }
        if (is_prefilling(other) && !other.stats.is_set()) {
            expect_fork(slot, *other.task, other.prompt.lora);
        }
    }
    std::vector<lh_sequence> donors;
    std::transform(others.begin(), others.end(), std::back_inserter(donors), std::mem_fn(&Text::sequence));
    const lh_sequence asked = prompt.sequence();
    const int most = int(text_of(task.tokens, std::min(n_exact, task.tokens.size() - 1)).size());
    const int n_reused = std::max(0, had.pass_to(lh_begin_prompt, cache_.get(), &asked, most, donors.data(), int(donors.size())));

    const llama_tokens reused(prompt.tokens.begin(), prompt.tokens.begin() + n_reused);
    if (n_reused == 0) {
        empty(slot);
    } else if (drafter_) {
        bring_drafter_to(reused, lh_keeps_drafter(cache_.get()) ? n_reused : std::min(n_reused, had.n_shared(prompt)), drafter_, slot.id, params_->speculative);
    }
    slot.prompt.tokens.clear();
    append_text(slot.prompt.tokens, reused, task.tokens, /* with_pixels */ false);
    held_[slot.id].adapters = prompt.adapters;
    held_[slot.id].n_exact = n_exact;

    const std::vector<SlotView> slots = views_();
    const bool is_alone = std::count_if(slots.begin(), slots.end(), [](const SlotView & each) { return each.task && !each.task->is_child(); }) == 1;
    if (is_alone && params_->kv_unified && params_->cache_idle_slots && flags_of(*params_).options.prompt_cache_mib > 0) {
        evict_idle(); // attention would pass over their cells
    }
    return true;
}

// With `n_cache_reuse`, where the prompt has left out a part of the slot's text.
bool SlotCache::reuses_by_shifting(const SlotView & slot, const Text & had, const Text & prompt) const {
    const int least = slot.task->params.n_cache_reuse, n_kept = had.n_shared(prompt);
    const llama_memory_t memory = llama_get_memory(ctx_);
    if (least <= 0 || least > prompt.size() - n_kept || had.adapters != prompt.adapters || slot.prompt.tokens.has_mtmd || slot.alora_start >= 0 ||
        slot.task->is_parent() || !llama_memory_can_shift(memory) || lh_checkpoint_size(ctx_) > 0 || llama_memory_seq_pos_min(memory, slot.id) != 0) {
        return false;
    }
    const llama_tokens & tokens = slot.prompt.tokens.get_tokens();
    const auto next = prompt.tokens.begin() + n_kept;
    return std::search(tokens.begin() + n_kept, tokens.end(), next, next + least) != tokens.end();
}

// The shared context has room for the busy slots, but has not counted the idle ones.
void SlotCache::make_room(const SlotView & slot) {
    const int margin = 1 + common_speculative_n_max(&params_->speculative);
    int n_cells = 0;
    for (const SlotView & each : views_()) {
        const int n_asked = each.task && (each.stats.is_set() || each.id == slot.id) ? each.task->n_tokens() + margin : 0;
        n_cells += each.is_swapped ? 0 : std::max(each.prompt.n_tokens(), n_asked);
    }
    if (params_->kv_unified && n_cells > int(llama_n_ctx(ctx_))) {
        evict_idle();
    }
}

int SlotCache::batch_end(const SlotView & slot) {
    if (!ctx_ || size_t(slot.prompt.n_tokens()) >= held_[slot.id].n_exact) {
        return INT_MAX;
    }
    const int position = slot.prompt.tokens.pos_next();
    for (const int fork : held_[slot.id].forks) {
        if (fork > position) {
            lh_expect_fork(cache_.get(), slot.id, fork);
        }
    }
    const int checkpoint = lh_next_checkpoint(cache_.get(), slot.id, position);
    return checkpoint == INT_MAX ? INT_MAX : int(n_tokens_before(slot.task->tokens, checkpoint));
}

void SlotCache::prefilled(const SlotView & slot) {
    if (ctx_ && is_prefilling(slot)) {
        held(slot).pass_to(lh_prefilled, cache_.get());
    }
}

void SlotCache::replied(const SlotView & slot) {
    if (!ctx_ || held_[slot.id].n_exact != SIZE_MAX || slot.stats.n_gen == 0) {
        return;
    }
    // After a draft, the slot may have tokens from beyond the reply's end.
    const size_t n_read = slot.task->tokens.size() + size_t(slot.stats.n_gen) - 1;
    Text text = { slot.id, text_of(slot.prompt.tokens, n_read), held_[slot.id].adapters };
    if (n_tokens_before(slot.prompt.tokens, text.size()) == n_read) {
        text.tokens.push_back(slot.sampled);
        text.pass_to(lh_replied, cache_.get(), slot.task->params.chat ? slot.task->tokens.pos_next() : 0);
    }
    if (slot.task->is_child()) { // llama.cpp empties its slot
        store(slot);
    }
}

void SlotCache::store(const SlotView & slot) {
    if (ctx_ && slot.prompt.n_tokens() > 0) {
        held(slot).pass_to(lh_store_sequence, cache_.get());
    }
}

void SlotCache::evict(const SlotView & slot) {
    store(slot);
    empty(slot);
}

void SlotCache::evict_idle() {
    for (const SlotView & slot : views_()) {
        if (!slot.task && slot.prompt.n_tokens() > 0) {
            evict(slot);
        }
    }
}

void SlotCache::prepare_shift(const SlotView & slot, int position) {
    store(slot);
    held_[slot.id].n_exact = std::min(held_[slot.id].n_exact, size_t(position));
    bool may_share = false;
    for (const SlotView & other : params_->kv_unified ? views_() : std::vector<SlotView>()) {
        if (other.id != slot.id && !other.is_swapped && other.prompt.n_tokens() > position) {
            may_share |= other.prompt.tokens.get_common_prefix(slot.prompt.tokens) > size_t(position);
        }
    }
    if (may_share) { // cells that come back into the context are its own
        evict_idle();
        SwappedState copy;
        copy.swap_out(slot.id, slot.memory);
        copy.swap_in(slot.id, slot.memory);
    }
}

void SlotCache::lend_checkpoints(const SlotView & slot) {
    slot.prompt.checkpoints.clear();
    if (!ctx_) {
        return;
    }
    const llama_model * model = llama_get_model(ctx_);
    const int n_covered = llama_model_is_recurrent(model) || llama_model_is_hybrid(model) ? 1 : llama_model_n_swa(model);
    for (Text text = held(slot); text.size() > 0 && slot.prompt.checkpoints.size() < MOST_SAVED_CHECKPOINTS;) {
        text.tokens.pop_back();
        const lh_checkpoint found = text.pass_to(lh_newest_checkpoint, cache_.get());
        if (!found.state) {
            return;
        }
        const auto checkpoint = std::make_shared<common_prompt_checkpoint>();
        checkpoint->update_pos(int64_t(n_tokens_before(slot.prompt.tokens, found.position)), std::max(0, found.position - n_covered), found.position - 1);
        checkpoint->data_tgt.assign(found.state, found.state + found.size);
        slot.prompt.checkpoints.push_front(checkpoint);
        text.tokens.resize(size_t(found.position));
    }
}

void SlotCache::adopt_restored(const SlotView & slot) {
    if (!ctx_) {
        return;
    }
    Held & its = held_[slot.id];
    std::random_device random;
    its.restored_salt = uint64_t(random()) << 32 | random();
    its.adapters = hash_of(slot.prompt.lora) + its.restored_salt;
    its.n_exact = lora_all_alora(slot.prompt.lora) ? 0 : SIZE_MAX;
    its.restored = held(slot).tokens;
    for (const auto & checkpoint : std::exchange(slot.prompt.checkpoints, {})) {
        const Text text = { slot.id, text_of(slot.prompt.tokens, size_t(checkpoint->n_tokens)), its.adapters };
        if (text.size() > 0 && text.size() == checkpoint->pos_max + 1) {
            text.pass_to(lh_add_checkpoint, cache_.get(), checkpoint->data_tgt.data(), checkpoint->data_tgt.size());
        }
    }
}

std::string SlotCache::metrics() const {
    const std::string name = "llamacpp:prompt_cache_bytes";
    return "# HELP " + name + " RAM of the prompt cache\n# TYPE " + name + " gauge\n" + name + " " + std::to_string(cache_ ? lh_prompt_cache_size(cache_.get()) : 0) + "\n";
}

} // namespace lh
