#include "cache/hybrid_cache.hpp"

#include "base/host_model.hpp"
#include "base/log.hpp"
#include "cache/expert_layer.hpp"
#include "llama-batch.h"
#include "llama-cparams.h"
#include "llama-model.h"

#include <algorithm>

namespace lh {

namespace {

constexpr size_t MIN_BYTES_TO_FILL = 64 << 20; // a smaller cache fills within a few tokens
constexpr float MIN_SCORE_TO_READ_BACK = 0.5f; // of an expert that leaves VRAM: a use in the last 70 tokens

double flops_of_a_layer(const llama_model & model) {
    double n_weights = 0;
    for (const auto & [name, tensor] : model.tensors_by_name) {
        if (name.rfind("blk.", 0) == 0) {
            n_weights += double(tensor->ne[0] * tensor->ne[1]) * (tensor->ne[2] > 1 ? model.hparams.n_expert_used_max() : 1);
        }
    }
    return 2 * n_weights / std::max(1u, model.hparams.n_layer());
}

} // namespace

HybridCache::HybridCache(const llama_model & model, const llama_cparams & cparams, llama_memory_i * memory, std::vector<Gpu> gpus, const lh_options & options) :
    dry_run_(model.no_alloc()),
    frozen_(options.moe_cache_upload_mib == 0),
    rates_(options.prefill_rates),
    last_layer_(int(model.hparams.n_layer()) - 1),
    layer_flops_(flops_of_a_layer(model)),
    layout_(plan_layout(model, std::move(gpus), cparams.moe_cache_size)),
    kv_(*this, layout_, frozen_ ? nullptr : memory),
    policy_(int(layout_.layers.size()), layout_.n_expert, layout_.pools, options.moe_cache_upload_mib * (1 << 20)),
    ram_(RamCache::of(model, cparams, policy_)),
    stores_(layout_.gpus.size()) {
    // llama.cpp reserves its buffers for a batch that is rounded up to a multiple of the sequences.
    const int largest_batch = int((cparams.n_ubatch + cparams.n_seq_max - 1) / cparams.n_seq_max * cparams.n_seq_max);
    if (!dry_run_) {
        kv_.move_out();
    }
    for (int index = 0; index < int(layout_.layers.size()); ++index) {
        layers_.push_back(std::make_unique<Layer>());
        layers_.back()->cache = this;
        layers_.back()->index = index;
        if (layout_.layers[index].pool >= 0) {
            Layer & layer = *layers_.back();
            const ggml_tensor * experts = layout_.layers[index].parts[0];
            const auto device_takes = [&](int64_t n_tokens) { return cparams.op_offload && offloads(layout_.gpus[layout_.gpu_of_layer(index)].backend, experts, n_tokens); };
            layer.on_disk = ram_ && ram_->layer_of(experts) == index;
            // The cache uploads for itself, so the batch at which ggml would (GGML_OP_OFFLOAD_MIN_BATCH) does not matter.
            layer.takes_uploads = device_takes(INT32_MAX) && !frozen_;
            layer.offloads_prefill = layer.takes_uploads && layout_.n_own_slots(layout_.layers[index].pool) >= layout_.n_slots_for_prefill();
            // Otherwise llama.cpp's own staging takes a large batch, unless it would read the mapping.
            const bool staged = !layer.offloads_prefill && !layer.on_disk && device_takes(LH_OFFLOAD_BATCH);
            layer.max_tokens = staged ? LH_OFFLOAD_BATCH - 1 : largest_batch;
            attach_layer(index, largest_batch);
        }
    }
    if (dry_run_) {
        return;
    }
    kv_.move_in();
    for (const Pool & pool : layout_.pools) {
        LLAMA_LOG_INFO("hybrid cache: %d slots of %.2f MiB for %zu layers on %s (%.1f%% of their experts)\n", pool.n_slots,
                       double(pool.expert_bytes) / (1 << 20), pool.layers.size(), ggml_backend_name(layers_[pool.layers[0]]->store->backend()),
                       100.0 * pool.n_slots / double(pool.layers.size() * layout_.n_expert));
    }
    if (*options.moe_cache_profile) {
        profile_ = std::make_unique<ProfileKeeper>(options.moe_cache_profile, ProfileShape{ n_layers(), layout_.n_expert });
        if (auto scores = profile_->load()) {
            swap_now(policy_.start_from(std::move(*scores)));
        }
    }
    if (ram_) {
        ram_->warm();
    } else if (!frozen_ && cparams.moe_cache_size >= MIN_BYTES_TO_FILL) {
        swap_now(policy_.fill());
    }
}

HybridCache::~HybridCache() {
    if (const totals sum = HybridCache::get_totals(); sum.hits + sum.misses > 0) {
        LLAMA_LOG_INFO("hybrid cache: %zu hits, %zu misses, %zu MiB uploaded\n", sum.hits, sum.misses, sum.uploaded_bytes >> 20);
    }
}

void HybridCache::attach_layer(int index, int max_tokens) {
    const int gpu = layout_.gpu_of_layer(index);
    if (!stores_[gpu]) {
        stores_[gpu] = std::make_unique<DeviceStore>(layout_, gpu, max_tokens, dry_run_, ram_.get());
    }
    Layer & layer = *layers_[index];
    layer.store = stores_[gpu].get();
    for (const ggml_tensor * part : layout_.layers[index].parts) {
        layer_of_[part] = &layer;
    }
    for (const ggml_tensor * tensor : layout_.layers[index].biases_and_scales) {
        layer_of_[tensor] = &layer;
        if (tensor->type == GGML_TYPE_F32) {
            std::vector<float> & values = layer.biases_and_scales[tensor];
            if (!dry_run_) {
                values.resize(ggml_nelements(tensor));
                ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
            }
        }
    }
}

// Uploads started at the last batch are waited for and mapped here, however early they ended,
// so that what is resident depends on the batches alone.
void HybridCache::begin_ubatch(const llama_ubatch & ubatch, uint32_t n_outputs) {
    if (HostModel * host = host_model()) {
        host->updated_scores(policy_.scores().size());
    }
    wait_for_uploads();
    map_uploads();
    const std::vector<Swap> swaps = policy_.begin_batch(int(ubatch.n_tokens), int(n_outputs));
    unmap_and_queue(swaps);
    for (const Swap & swap : swaps) {
        if (swap.out.layer >= 0 && layers_[swap.out.layer]->on_disk && policy_.score(swap.out) > MIN_SCORE_TO_READ_BACK) {
            ram_->expect(swap.out);
        }
    }
    flush(/* in_background */ true);
    for (const auto & layer : layers_) {
        layer->routed.clear();
    }
    last_counts_ = {};
}

bool HybridCache::end_ubatch() {
    for (const auto & store : stores_) {
        if (store) {
            store->uploader().send_rest();
        }
    }
    for (const auto & layer : layers_) {
        if (!layer->routed.empty()) {
            policy_.count(layer->index, layer->routed.data(), layer->n_used, int(layer->routed.size()) / layer->n_used);
        }
    }
    if (policy_.in_prompt()) { // what was sent ahead for a layer that then bypassed the cache
        wait_for_uploads();
        map_uploads();
    }
    swap_now(policy_.end_batch());
    if (disk_has_failed()) {
        return false;
    }
    if (profile_ && !frozen_) {
        profile_->update(policy_.scores());
    }
    return true;
}

void HybridCache::wait_for_uploads() {
    for (const auto & store : stores_) {
        if (store) {
            store->uploader().wait();
        }
    }
}

void HybridCache::map_uploads() {
    for (const Swap & swap : policy_.commit()) {
        layers_[swap.in.layer]->store->map(swap.in, swap.slot);
    }
}

void HybridCache::unmap_and_queue(const std::vector<Swap> & swaps) {
    for (const Swap & swap : swaps) {
        DeviceStore & store = *layers_[swap.in.layer]->store;
        if (swap.out.layer >= 0) {
            store.map(swap.out, NO_SLOT);
        }
        upload(swap.in, {}, swap.slot);
    }
}

void HybridCache::upload(ExpertId id, const std::vector<ggml_tensor *> & banks, int slot) {
    layers_[id.layer]->store->queue_upload(id, slot, layers_[id.layer]->on_disk, banks);
    uploaded_bytes_ += layout_.pools[layout_.layers[id.layer].pool].expert_bytes;
}

void HybridCache::flush(bool in_background) {
    for (const auto & store : stores_) {
        if (store) {
            store->flush(in_background);
        }
    }
}

void HybridCache::swap_now(const std::vector<Swap> & swaps) {
    if (swaps.empty()) {
        return;
    }
    unmap_and_queue(swaps);
    flush(/* in_background */ false);
    map_uploads();
    flush(/* in_background */ false);
}

void HybridCache::Layer::note_routing(const MissOp::Operand & ids) {
    n_used = int(ids.ne[0]);
    ids.append_ids(routed);
}

void HybridCache::Layer::count(const MissOp::Operand & ids) {
    if (offloads_batch(ids.ne[1])) {
        return;
    }
    const int32_t * slots = cache->policy_.slots_of(index);
    const size_t first = routed.size();
    note_routing(ids);
    for (size_t i = first; i < routed.size(); ++i) {
        for (LayerCounts * each : { &counts, &cache->last_counts_ }) {
            ++(slots[routed[i]] == NO_SLOT ? each->misses : each->hits);
        }
    }
}

void HybridCache::Layer::on_idle(ggml_tensor * op) {
    offloads_batch(op->ne[1]) ? store->uploader().send_rest() : store->uploader().send_share();
}

void HybridCache::Layer::before(ggml_tensor * op) {
    if (offloads_batch(op->ne[1])) {
        cache->split_misses(*this, MissOp::operand(op, MissOp::IDS));
    }
}

void HybridCache::Layer::after(ggml_tensor * op) {
    if (offloads_batch(op->ne[1])) {
        cache->start_hits(*this, op->ne[1]);
    }
}

bool HybridCache::Layer::finish_if_all_hit(ggml_tensor * op) {
    const int32_t * slots = cache->policy_.slots_of(index);
    const MissOp::Operand ids = MissOp::operand(op, MissOp::IDS);
    for (int64_t token = 0; token < ids.ne[1]; ++token) {
        const int32_t * row = ids.at<int32_t>(token * ids.nb[1]);
        if (std::any_of(row, row + ids.ne[0], [&](int32_t expert) { return slots[expert] == NO_SLOT; })) {
            return false;
        }
    }
    std::memset(op->data, 0, ggml_nbytes(op));
    count(ids);
    return true;
}

void HybridCache::compute_misses(ggml_tensor * out, int thread, int n_threads, void * steps) {
    Layer & layer = static_cast<Layer &>(*static_cast<HostSteps *>(steps));
    layer.cache->miss_op_.run(layer.weights, layer.cache->policy_.slots_of(layer.index), out, n_threads);
    if (thread == 0) {
        layer.count(MissOp::operand(out, MissOp::IDS));
    }
}

void HybridCache::count_offloaded(const ggml_tensor * w, const ggml_tensor * ids, const int32_t * data) {
    if (const auto found = layer_of_.find(w); found != layer_of_.end() && found->second->routed.empty()) {
        found->second->note_routing({ ids->ne, ids->nb, reinterpret_cast<const char *>(data) });
    }
}

int64_t HybridCache::copy_experts(ggml_backend_t backend, const ggml_tensor * w, ggml_tensor * dst, int64_t expert, int64_t last) {
    const auto found = layer_of_.find(w);
    if (found == layer_of_.end() || found->second->store->backend() != backend) {
        return 0;
    }
    DeviceStore & store = *found->second->store;
    const int32_t * slots = policy_.slots_of(found->second->index);
    const int64_t n_absent = std::find_if(slots + expert, slots + last + 1, [](int32_t slot) { return slot != NO_SLOT; }) - (slots + expert);
    if (n_absent > 0) {
        store.copy_absent(w, dst, expert, n_absent);
        return n_absent;
    }
    store.copy_matrix(store.bank(w), slots[expert], dst, expert);
    return 1;
}

std::map<ggml_backend_buffer_type_t, size_t> HybridCache::memory_breakdown() const {
    std::map<ggml_backend_buffer_type_t, size_t> total;
    for (const auto & store : stores_) {
        if (store) {
            store->add_memory(total);
            total[store->buft()] -= kv_.bytes_on(store->buft()); // which the KV cache reports
        }
    }
    return total;
}

llama_moe_cache::totals HybridCache::get_totals() const {
    totals sum = { 0, 0, size_t(uploaded_bytes_), 0, 0 };
    for (const auto & layer : layers_) {
        sum.hits += layer->counts.hits;
        sum.misses += layer->counts.misses;
    }
    for (int pool = 0; pool < int(layout_.pools.size()); ++pool) {
        sum.slots += policy_.n_usable_slots(pool);
    }
    for (const auto & [buft, bytes] : memory_breakdown()) {
        sum.device_bytes += bytes;
    }
    return sum;
}

int HybridCache::n_resident(int layer) const {
    const int32_t * slots = policy_.slots_of(layer);
    return layout_.n_expert - int(std::count(slots, slots + layout_.n_expert, NO_SLOT));
}

} // namespace lh
