#include "cache/kv_in_slots.hpp"

#include "ggml-alloc.h"
#include "llama-kv-cache.h"
#include "llamahybrid.h"
#include "prompt_cache/context_memory.hpp"

#include <algorithm>

namespace lh {

namespace {

constexpr uint32_t CELL_PADDING = 256;  // attention reads a multiple of so many
constexpr uint32_t SPARE_CELLS = 1024;  // are kept when the text gets shorter, as it does after each draft
constexpr double MOST_UNUSABLE = 0.05;  // of a pool: the banks differ in size, so a full context leaves gaps in the larger
constexpr size_t LARGEST_SAFE_BANK = INT32_MAX; // on a backend that limits its buffers

} // namespace

KvInSlots::KvInSlots(SlotLender & cache, Layout & layout, llama_memory_i * memory) :
    cache_(cache), layout_(layout), kv_(memory ? full_attention_cache(*memory) : nullptr) {
    // Otherwise the cells in use are not at the start of each tensor.
    if (kv_ && !kv_->v_trans && kv_->n_stream == 1 && kv_->swa_type == LLAMA_SWA_TYPE_NONE && !kv_->other) {
        for (int gpu = 0; gpu < int(layout.gpus.size()); ++gpu) {
            if (const int pool = layout.largest_pool(gpu); pool >= 0) {
                add_ranges(layout, pool);
            }
        }
    }
}

// The largest first.
std::vector<ggml_tensor *> KvInSlots::tensors_on(ggml_backend_buffer_type_t buft) const {
    std::vector<ggml_tensor *> tensors;
    for (const auto & layer : kv_->layers) {
        for (ggml_tensor * tensor : { layer.k, layer.v }) {
            if (tensor && ggml_nbytes(tensor) > 0 && ggml_backend_buffer_get_type(tensor->buffer) == buft) {
                tensors.push_back(tensor);
            }
        }
    }
    std::stable_sort(tensors.begin(), tensors.end(), [](const ggml_tensor * a, const ggml_tensor * b) { return a->nb[1] > b->nb[1]; });
    return tensors;
}

void KvInSlots::add_ranges(Layout & layout, int index) {
    Pool & pool = layout.pools[index];
    const ggml_backend_buffer_type_t buft = layout.gpus[layout.gpu_of_pool[index]].buft;
    const std::vector<ggml_tensor *> & parts = layout.parts_of(index), tensors = tensors_on(buft);
    const size_t most_bytes = std::max(ggml_backend_buft_get_max_size(buft), LARGEST_SAFE_BANK);
    const int n_own = pool.n_slots, n_experts = int(pool.layers.size()) * layout.n_expert;
    const int least = std::max({ layout.n_used, std::min(n_own, layout.n_slots_for_prefill()), int(n_own * (1 - MOST_UNUSABLE)) });

    const size_t first_range = ranges_.size();
    size_t bytes = 0;
    for (auto next = tensors.begin(); size_t(tensors.end() - next) >= parts.size() && pool.n_slots < n_experts; next += parts.size()) {
        Range range = { index, 0, 0, { next, next + parts.size() } };
        for (size_t bank = 0; bank < parts.size(); ++bank) {
            const size_t size = ggml_backend_buft_get_alloc_size(buft, next[bank]) + ggml_backend_buft_get_alignment(buft);
            range.n_slots = std::max(range.n_slots, int((size - 1) / parts[bank]->nb[2]) + 1 + layout.is_overread(index));
            bytes += ggml_nbytes(next[bank]);
        }
        const int n_slots = n_own + int(bytes / pool.expert_bytes), n_shared = pool.n_shared_slots + range.n_slots;
        const auto is_too_large = [&](const ggml_tensor * part) {
            const size_t size = (n_slots + layout.n_used + 1) * part->nb[2];
            return size > most_bytes || size / part->nb[0] > INT32_MAX;
        };
        if (n_slots - n_shared < least || std::any_of(parts.begin(), parts.end(), is_too_large)) {
            break;
        }
        pool.n_slots = n_slots;
        pool.n_shared_slots = n_shared;
        ranges_.push_back(std::move(range));
    }
    for (int i = int(first_range), slot = pool.n_slots - pool.n_shared_slots; i < int(ranges_.size()); slot += ranges_[i++].n_slots) {
        ranges_[i].first_slot = slot;
    }
}

void KvInSlots::move_out() {
    if (ranges_.empty()) {
        return;
    }
    for (auto & [ctx, buffer] : kv_->ctxs_bufs) {
        if (const ggml_backend_buffer_type_t buft = ggml_backend_buffer_get_type(buffer.get()); bytes_on(buft) > 0) {
            buffer.reset(ggml_backend_buft_alloc_buffer(buft, 0));
            for (ggml_tensor * tensor = ggml_get_first_tensor(ctx.get()); tensor; tensor = ggml_get_next_tensor(ctx.get(), tensor)) {
                tensor->buffer = nullptr;
                tensor->data = tensor->extra = nullptr;
            }
        }
    }
}

void KvInSlots::move_in() {
    if (ranges_.empty()) {
        return;
    }
    for (const Range & range : ranges_) {
        for (size_t i = 0; i < range.tensors.size(); ++i) {
            const ggml_tensor * bank = cache_.bank(range.pool, i);
            buffers_.push_back(*bank->buffer); // the same memory, but a backend must not take it for weights
            buffers_.back().usage = GGML_BACKEND_BUFFER_USAGE_ANY;
            ggml_backend_tensor_alloc(&buffers_.back(), range.tensors[i], static_cast<char *>(bank->data) + start_in_bank(range, i));
        }
    }
    for (auto & [ctx, buffer] : kv_->ctxs_bufs) { // the tensors that no range has taken, and all the views
        const ggml_backend_buffer_type_t buft = ggml_backend_buffer_get_type(buffer.get());
        if (bytes_on(buft) > 0 && ggml_backend_alloc_ctx_tensors_from_buft_size(ctx.get(), buft) > 0) {
            buffer = llama_memory_bufs::alloc_buf(ctx.get(), buft, /* no_alloc */ false, "kv cache");
            ggml_backend_buffer_clear(buffer.get(), 0);
        }
        for (ggml_tensor * tensor = ggml_get_first_tensor(ctx.get()); tensor; tensor = ggml_get_next_tensor(ctx.get(), tensor)) {
            if (tensor->view_src && !tensor->buffer) {
                ggml_backend_view_init(tensor);
            }
        }
    }
    kv_->shared_memory = this;
    hold(0);
}

// A kernel that reads past an expert must find no KV data there, so such a range begins with an empty slot.
size_t KvInSlots::start_in_bank(const Range & range, size_t bank) const {
    const size_t alignment = ggml_backend_buft_get_alignment(layout_.gpus[layout_.gpu_of_pool[range.pool]].buft);
    return GGML_PAD((range.first_slot + layout_.is_overread(range.pool)) * layout_.parts_of(range.pool)[bank]->nb[2], alignment);
}

int KvInSlots::n_slots_for(const Range & range, uint32_t n_cells) const {
    const size_t n_rows = GGML_PAD(std::max(n_cells, 1u), CELL_PADDING) + 1; // a kernel may read into the next row
    size_t end = 0;
    for (size_t bank = 0; bank < range.tensors.size(); ++bank) {
        end = std::max(end, (start_in_bank(range, bank) + n_rows * range.tensors[bank]->nb[1] - 1) / layout_.parts_of(range.pool)[bank]->nb[2] + 1);
    }
    return std::min(int(end) - range.first_slot, range.n_slots);
}

// llama.cpp places all of a prompt's ubatches on trial, and then starts again from the first.
void KvInSlots::fit(uint32_t n_cells, uint32_t n_tokens) {
    resize(n_cells, /* may_shrink */ n_tokens < LH_OFFLOAD_BATCH);
}

// Slots are zeroed as they change hands. Attention multiplies even its masked cells, and an expert's bytes may be NaN there.
void KvInSlots::resize(uint32_t n_cells, bool may_shrink) {
    const auto n_wanted = [&](const Range & range) {
        return std::clamp(range.n_held, n_slots_for(range, n_cells), may_shrink ? n_slots_for(range, n_cells + SPARE_CELLS) : range.n_slots);
    };
    if (std::all_of(ranges_.begin(), ranges_.end(), [&](const Range & range) { return n_wanted(range) == range.n_held; })) {
        return;
    }
    cache_.finish_uploads();
    for (Range & range : ranges_) {
        const int from = std::min(range.n_held, n_wanted(range)), to = std::max(range.n_held, n_wanted(range));
        const std::vector<int> slots = slots_from(range.first_slot + from, to - from);
        from == range.n_held ? cache_.withdraw(range.pool, slots) : cache_.restore(range.pool, slots);
        ggml_backend_synchronize(layout_.gpus[layout_.gpu_of_pool[range.pool]].backend);
        zero(range, from, to);
        range.n_held = n_wanted(range);
    }
    cache_.write_maps();
}

void KvInSlots::clear() {
    for (const Range & range : ranges_) {
        zero(range, 0, range.n_held);
    }
}

void KvInSlots::zero(const Range & range, int from, int to) const {
    for (size_t i = 0; i < range.tensors.size() && from < to; ++i) {
        ggml_tensor * bank = cache_.bank(range.pool, i);
        ggml_backend_tensor_memset(bank, 0, (range.first_slot + from) * bank->nb[2], (to - from) * bank->nb[2]);
    }
}

size_t KvInSlots::bytes_on(ggml_backend_buffer_type_t buft) const {
    size_t bytes = 0;
    for (const Range & range : ranges_) {
        for (const ggml_tensor * tensor : range.tensors) {
            bytes += layout_.gpus[layout_.gpu_of_pool[range.pool]].buft == buft ? ggml_nbytes(tensor) : 0;
        }
    }
    return bytes;
}

void KvInSlots::add_memory(std::map<ggml_backend_buffer_type_t, size_t> & total) const {
    for (const Gpu & gpu : layout_.gpus) {
        if (const size_t bytes = bytes_on(gpu.buft)) {
            total[gpu.buft] += bytes;
        }
    }
}

} // namespace lh
