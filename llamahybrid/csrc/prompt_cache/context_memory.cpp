#include "prompt_cache/context_memory.hpp"

#include "llama-context.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "prompt_cache/kv_range.hpp"

#include <cstring>
#include <stdexcept>
#include <typeinfo>

namespace lh {

namespace {

// Not a subclass, which may keep more.
template <typename Kind> Kind * exactly(llama_memory_i & memory) {
    return typeid(memory) == typeid(Kind) ? static_cast<Kind *>(&memory) : nullptr;
}

size_t size_of(const llama_memory_i & memory) {
    size_t total = 0;
    for (const auto & each : memory.memory_breakdown()) {
        total += each.second;
    }
    return total;
}

llama_state_seq_flags flags_for(bool is_whole) {
    return is_whole ? 0 : LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
}

// A GPU takes them at one go.
struct Copies {
    std::vector<ggml_tensor *> tensors;
    std::vector<size_t> offsets, sizes, places;

    void add(ggml_tensor * tensor, size_t offset, size_t size, size_t place) {
        tensors.push_back(tensor);
        offsets.push_back(offset);
        sizes.push_back(size);
        places.push_back(place);
    }
};

class BlockWriter : public KvRangeWriter {
public:
    void write(const void * data, size_t size) override {
        const auto * bytes = static_cast<const uint8_t *>(data);
        for (size_t i = 0; i < size; ++i) {
            metadata_.emplace_back(size_++, bytes[i]);
        }
    }
    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        copies_.add(tensor, offset, size, size_);
        size_ += size;
    }
    size_t n_bytes() override { return size_; }

    Bytes finish() const {
        Bytes block(size_);
        for (const auto & [place, byte] : metadata_) {
            block[place] = byte;
        }
        ggml_backend_tensor_get_n(copies_.tensors.data(), block.data(), copies_.offsets.data(), copies_.sizes.data(), copies_.places.data(), copies_.tensors.size());
        return block;
    }

private:
    size_t size_ = 0;
    std::vector<std::pair<size_t, uint8_t>> metadata_;
    Copies copies_;
};

class BlockReader : public KvRangeReader {
public:
    explicit BlockReader(const Bytes & block) : block_(block) {}

    void read(void * data, size_t size) override { std::memcpy(data, block_.data() + take(size), size); }
    void read_tensor(ggml_tensor * tensor, size_t offset, size_t size) override { copies_.add(tensor, offset, size, take(size)); }
    size_t n_bytes() override { return n_read_; }

    // False if the cache has no room.
    bool append_to(const std::vector<llama_kv_cache *> & caches, int sequence) {
        copies_ = {};
        try {
            for (llama_kv_cache * cache : caches) {
                cache->state_read(*this, sequence);
            }
        } catch (const std::runtime_error &) {
            return false;
        }
        ggml_backend_tensor_set_n(copies_.tensors.data(), block_.data(), copies_.offsets.data(), copies_.sizes.data(), copies_.places.data(), copies_.tensors.size());
        return true;
    }

private:
    size_t take(size_t size) {
        if (size > block_.size() - n_read_) {
            throw std::runtime_error("the block ends too soon");
        }
        return (n_read_ += size) - size;
    }

    const Bytes & block_;
    size_t n_read_ = 0;
    Copies copies_;
};

} // namespace

llama_kv_cache * full_attention_cache(llama_memory_i & memory) {
    if (auto * windowed = exactly<llama_kv_cache_iswa>(memory)) {
        return windowed->get_base();
    }
    if (auto * hybrid = exactly<llama_memory_hybrid>(memory)) {
        return hybrid->get_mem_attn();
    }
    auto * hybrid_windowed = exactly<llama_memory_hybrid_iswa>(memory);
    return hybrid_windowed ? hybrid_windowed->get_mem_attn()->get_base() : exactly<llama_kv_cache>(memory);
}

ContextMemory::ContextMemory(llama_context * ctx) : ctx_(ctx) {
    const llama_model * model = llama_get_model(ctx);
    llama_memory_i & memory = *llama_get_memory(ctx);
    window_ = llama_model_n_swa(model);
    is_recurrent_ = llama_model_is_recurrent(model) || llama_model_is_hybrid(model);
    needs_checkpoints_ = is_recurrent_ || window_ > 0;
    if (llama_kv_cache * full = full_attention_cache(memory)) {
        caches_ = { full };
    }
    has_blocks_ = !caches_.empty() || exactly<llama_memory_recurrent>(memory);
    if (exactly<llama_kv_cache>(memory)) {
        needs_checkpoints_ = is_recurrent_ = false; // as in a hybrid model's MTP block
    } else if (auto * windowed = exactly<llama_kv_cache_iswa>(memory)) {
        needs_checkpoints_ = windowed->get_swa()->get_size() < windowed->get_base()->get_size();
        if (!needs_checkpoints_) {
            caches_.push_back(windowed->get_swa());
        }
    }
}

bool ContextMemory::add_drafter(llama_context * drafter) {
    const ContextMemory its(drafter);
    if (!has_blocks_ || caches_.empty() || !its.has_blocks_ || its.needs_checkpoints_ || its.can_share() != can_share()) {
        return false;
    }
    drafter_ = drafter;
    drafter_caches_ = its.caches_;
    return true;
}

bool ContextMemory::can_share() const {
    return has_blocks_ && (caches_.empty() || caches_[0]->get_n_stream() == 1);
}

size_t ContextMemory::checkpoint_size() const {
    llama_memory_i * memory = llama_get_memory(ctx_);
    const auto * recurrent = dynamic_cast<const llama_memory_recurrent *>(memory);
    const auto * windowed = dynamic_cast<const llama_kv_cache_iswa *>(memory);
    if (const auto * hybrid = dynamic_cast<const llama_memory_hybrid *>(memory)) {
        recurrent = hybrid->get_mem_recr();
    } else if (const auto * hybrid_windowed = dynamic_cast<const llama_memory_hybrid_iswa *>(memory)) {
        recurrent = hybrid_windowed->get_mem_recr();
        windowed = hybrid_windowed->get_mem_attn();
    }
    size_t size = recurrent ? size_of(*recurrent) / recurrent->size / (1 + recurrent->n_rs_seq) : 0;
    if (const llama_kv_cache * window = windowed && needs_checkpoints_ ? windowed->get_swa() : nullptr) {
        size += size_of(*window) / (size_t(window->get_size()) * window->get_n_stream()) * window_;
    }
    return size;
}

std::vector<int64_t> ContextMemory::layout() const {
    const llama_cparams & params = ctx_->get_cparams();
    std::vector<int64_t> facts = { LLAMA_STATE_SEQ_VERSION, params.flash_attn, needs_checkpoints_, params.kv_unified ? 1 : int64_t(params.n_seq_max) };
    for (const llama_kv_cache * cache : all_caches()) {
        facts.push_back(int64_t(cache->get_layer_ids().size()));
    }
    return facts;
}

int ContextMemory::length(int sequence) const {
    return llama_memory_seq_pos_max(llama_get_memory(ctx_), sequence) + 1;
}

// A recurrent state's snapshots for drafts are not used: another sequence's batch can move the state away from them.
bool ContextMemory::can_cut(int sequence, int position) const {
    const int held = length(sequence);
    if (position > held || is_recurrent_ || (position == held && needs_checkpoints_)) {
        return position == held;
    }
    return window_ == 0 || llama_memory_seq_pos_min(llama_get_memory(ctx_), sequence) <= std::max(0, position - window_);
}

bool ContextMemory::cut(int sequence, int position) {
    if (position == 0) {
        clear(sequence);
        return true;
    }
    if (!can_cut(sequence, position) || !llama_memory_seq_rm(llama_get_memory(ctx_), sequence, position, -1)) {
        return false;
    }
    for (llama_kv_cache * cache : drafter_caches_) {
        cache->seq_rm(sequence, position, -1);
    }
    return true;
}

bool ContextMemory::load_checkpoint(int sequence, const Bytes & state, bool is_whole, int position) {
    return llama_state_seq_set_data_ext(ctx_, state.data(), state.size(), sequence, flags_for(is_whole)) == state.size() &&
        llama_memory_seq_rm(llama_get_memory(ctx_), sequence, position, -1) && cut(sequence, position);
}

bool ContextMemory::append_block(int sequence, int start, const Bytes & block) {
    synchronize();
    for (llama_kv_cache * cache : all_caches()) {
        cache->seq_rm(sequence, start, -1);
    }
    BlockReader reader(block);
    if (!reader.append_to(caches_, sequence)) {
        return false;
    }
    if (!reader.append_to(drafter_caches_, sequence)) { // which costs only drafts
        llama_memory_seq_rm(llama_get_memory(drafter_), sequence, -1, -1);
    }
    return true;
}

void ContextMemory::share(int donor, int sequence, int n_tokens) {
    clear(sequence);
    for (llama_kv_cache * cache : all_caches()) {
        cache->seq_cp(donor, sequence, 0, n_tokens);
    }
}

void ContextMemory::clear(int sequence) {
    for (llama_context * ctx : { ctx_, drafter_ }) {
        if (ctx) {
            llama_memory_seq_rm(llama_get_memory(ctx), sequence, -1, -1);
        }
    }
}

Bytes ContextMemory::read_checkpoint(int sequence, bool is_whole) const {
    Bytes state(llama_state_seq_get_size_ext(ctx_, sequence, flags_for(is_whole)));
    if (llama_state_seq_get_data_ext(ctx_, state.data(), state.size(), sequence, flags_for(is_whole)) != state.size()) {
        throw std::runtime_error("cannot copy the context's state");
    }
    return state;
}

std::optional<Bytes> ContextMemory::read_block(int sequence, int from, int to) const {
    if (std::any_of(caches_.begin(), caches_.end(), [&](const llama_kv_cache * cache) { return cache->seq_pos_min(sequence) > from; })) {
        return std::nullopt;
    }
    synchronize();
    BlockWriter writer;
    writer.from = from;
    writer.to = to;
    for (const llama_kv_cache * cache : all_caches()) {
        cache->state_write(writer, sequence);
    }
    return writer.finish();
}

std::vector<llama_kv_cache *> ContextMemory::all_caches() const {
    std::vector<llama_kv_cache *> all = caches_;
    all.insert(all.end(), drafter_caches_.begin(), drafter_caches_.end());
    return all;
}

void ContextMemory::synchronize() const {
    llama_synchronize(ctx_);
    if (drafter_) {
        llama_synchronize(drafter_);
    }
}

} // namespace lh
