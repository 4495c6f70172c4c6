#include "cache/device_store.hpp"

#include "ggml-alloc.h"
#include "llama-memory.h"
#include "memory/free_vram.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace lh {

namespace {

// Beyond this, one copy of the whole map is cheaper than a copy for each entry.
constexpr size_t MAX_SEPARATE_WRITES = 12;

ggml_context_ptr new_context(size_t n_tensors) {
    return ggml_context_ptr(ggml_init({ n_tensors * ggml_tensor_overhead(), nullptr, /* no_alloc */ true }));
}

} // namespace

DeviceStore::DeviceStore(const Layout & layout, int gpu, int max_tokens, bool dry_run, RamCache * ram) :
    layout_(layout), gpu_(layout.gpus[gpu]), feed_(ram ? std::make_unique<UploadFeed>(*ram) : nullptr) {
    create_tensors(gpu);
    device_bytes_ = ggml_backend_alloc_ctx_tensors_from_buft_size(tensors_.get(), gpu_.buft);
    for (int layer : layers_) {
        device_bytes_ += layout.operand_pack_bytes(layer);
    }

    ggml_backend_dev_t device = ggml_backend_get_device(gpu_.backend);
    size_t free = 0, total = 0;
    lh_device_memory(device, &free, &total);
    // Some drivers would spill to host memory instead of failing, and run slowly without a word.
    if (!dry_run && total > 0 && device_bytes_ > free) {
        throw std::runtime_error("the hybrid cache needs " + std::to_string(device_bytes_ >> 20) + " MiB on " + ggml_backend_dev_name(device) +
                                 ", which has " + std::to_string(free >> 20) + " MiB free; make the cache or the context smaller");
    }
    buffer_ = llama_memory_bufs::alloc_buf(tensors_.get(), gpu_.buft, dry_run, "hybrid cache");
    ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    if (dry_run) {
        return;
    }
    int64_t width = 0;
    for (int layer : layers_) {
        width = std::max(width, layout.layers[layer].parts.back()->ne[1]);
    }
    operand_pack_ = std::make_unique<OperandPack>(layout, gpu_, layers_);
    misses_ = allocate_pinned(device, width * max_tokens * sizeof(float));
    host_map_ = allocate_pinned(device, ggml_nbytes(map_));
    uploader_ = std::make_unique<Uploader>(device);
    fill_tensors();
}

void DeviceStore::create_tensors(int gpu) {
    constexpr size_t MAX_TENSORS_PER_LAYER = 16;
    tensors_ = new_context(MAX_TENSORS_PER_LAYER * layout_.layers.size() + 1);
    ggml_context * ctx = tensors_.get();
    map_ = ggml_new_tensor_3d(ctx, GGML_TYPE_I32, layout_.n_used, layout_.n_expert, int64_t(layout_.layers.size()));
    ggml_set_name(map_, "hybrid_cache.map");

    for (int pool = 0; pool < int(layout_.pools.size()); ++pool) {
        if (layout_.gpu_of_pool[pool] != gpu) {
            continue;
        }
        const std::vector<int> & layers = layout_.pools[pool].layers;
        layers_.insert(layers_.end(), layers.begin(), layers.end());
        for (size_t part = 0; part < layout_.layers[layers[0]].parts.size(); ++part) {
            const ggml_tensor * like = layout_.layers[layers[0]].parts[part];
            ggml_tensor * bank = ggml_new_tensor_3d(ctx, like->type, like->ne[0], like->ne[1], layout_.n_allocated_slots(pool));
            ggml_format_name(bank, "hybrid_cache.bank.%d.%zu", pool, part);
            for (int layer : layers) {
                const ggml_tensor * host = layout_.layers[layer].parts[part];
                stand_ins_[host] = ggml_view_3d(ctx, bank, bank->ne[0], bank->ne[1], layout_.n_addressable_slots(pool), bank->nb[1], bank->nb[2], 0);
                ggml_format_name(stand_ins_[host], "hybrid_cache.%s", host->name);
            }
        }
    }
    // Left in host memory, each of these would cost a round trip in every layer.
    for (int layer : layers_) {
        for (const ggml_tensor * host : layout_.layers[layer].biases_and_scales) {
            if (ggml_backend_buffer_is_host(host->buffer)) {
                stand_ins_[host] = ggml_format_name(ggml_dup_tensor(ctx, host), "hybrid_cache.%s", host->name);
            }
        }
    }
}

void DeviceStore::fill_tensors() {
    ggml_backend_buffer_clear(buffer_.get(), 0);
    ggml_backend_buffer_clear(host_map_.get(), 0);
    for (int layer : layers_) {
        for (const ggml_tensor * host : layout_.layers[layer].biases_and_scales) {
            if (ggml_tensor * copy = stand_in(host)) {
                ggml_backend_tensor_set(copy, host->data, 0, ggml_nbytes(host));
            }
        }
        for (int expert = 0; expert < layout_.n_expert; ++expert) {
            map({ layer, expert }, NO_SLOT);
        }
    }
    flush(false);
}

ggml_tensor * DeviceStore::stand_in(const ggml_tensor * host) const {
    const auto found = stand_ins_.find(host);
    return found == stand_ins_.end() ? nullptr : found->second;
}

// All layers share the buffer. The CPU's next op starts only when its input has come back from the
// device, and the stream puts that after the copy of this result.
void DeviceStore::place_misses(ggml_tensor * misses) const {
    if (misses_) {
        ggml_backend_tensor_alloc(misses_.get(), misses, ggml_backend_buffer_get_base(misses_.get()));
    }
}

MissOp::Operands DeviceStore::bundle(ggml_context * ctx, int layer, const MissOp::Operands & operands) const {
    return operand_pack_ ? operand_pack_->bundle(ctx, layer, operands) : operands;
}

void DeviceStore::map(ExpertId id, int slot) {
    if (changed_.empty()) {
        // Earlier batches may still be reading the slots, and the last write may still be reading
        // host_map_. The scheduler is about to wait here anyway, to copy the batch's inputs.
        ggml_backend_synchronize(gpu_.backend);
    }
    const size_t offset = id.layer * map_->nb[2] + id.expert * map_->nb[1];
    int32_t * entry = static_cast<int32_t *>(ggml_backend_buffer_get_base(host_map_.get())) + offset / sizeof(int32_t);
    const int first_zero_slot = layout_.pools[layout_.layers[id.layer].pool].n_slots;
    for (int position = 0; position < layout_.n_used; ++position) {
        entry[position] = slot == NO_SLOT ? first_zero_slot + position : slot;
    }
    changed_.push_back(offset);
}

bool DeviceStore::is_pinned(const ggml_tensor * host) const {
    return ggml_backend_buffer_get_type(host->buffer) == ggml_backend_dev_host_buffer_type(ggml_backend_get_device(gpu_.backend));
}

void DeviceStore::queue_upload(ExpertId id, int slot, bool from_disk, const std::vector<ggml_tensor *> & banks) {
    if (from_disk) {
        feed_->push(id, layout_.layers[id.layer].parts);
    }
    for (size_t part = 0; part < layout_.layers[id.layer].parts.size(); ++part) {
        const ggml_tensor * host = layout_.layers[id.layer].parts[part];
        const size_t size = host->nb[2];
        const char * data = from_disk ? nullptr : static_cast<const char *>(host->data) + id.expert * size;
        uploads_.push_back({ banks.empty() ? bank(host) : banks[part], slot * size, data, size, is_pinned(host), from_disk ? feed_.get() : nullptr });
    }
}

// map() has drained the compute stream, and whatever is queued on it from now on comes after the new
// map. So no kernel can read an unmapped slot, and its upload need not wait for anything.
void DeviceStore::flush(bool in_background) {
    write_map();
    uploader_->post(std::exchange(uploads_, {}), layers_.size());
    if (!in_background) {
        uploader_->wait();
    }
}

void DeviceStore::post_uploads(size_t n_shares) {
    uploader_->post(std::exchange(uploads_, {}), n_shares);
    uploader_->send_share();
}

void DeviceStore::write_map() {
    const char * host = static_cast<const char *>(ggml_backend_buffer_get_base(host_map_.get()));
    if (changed_.size() > MAX_SEPARATE_WRITES) {
        ggml_backend_tensor_set_async(gpu_.backend, map_, host, 0, ggml_nbytes(map_));
    } else {
        for (size_t offset : changed_) {
            ggml_backend_tensor_set_async(gpu_.backend, map_, host + offset, offset, map_->nb[1]);
        }
    }
    changed_.clear();
}

void DeviceStore::copy_matrix(ggml_tensor * from, int64_t from_index, ggml_tensor * to, int64_t to_index) const {
    const ggml_context_ptr views = new_context(2);
    const auto matrix = [&](ggml_tensor * of, int64_t index) {
        ggml_tensor * view = ggml_view_2d(views.get(), of, of->ne[0], of->ne[1], of->nb[1], index * of->nb[2]);
        ggml_backend_view_init(view);
        return view;
    };
    ggml_backend_tensor_copy_async(gpu_.backend, gpu_.backend, matrix(from, from_index), matrix(to, to_index));
}

// From pageable memory, the driver would stage the copy itself and block until it ends.
void DeviceStore::copy_absent(const ggml_tensor * host, ggml_tensor * staging, int64_t first_expert, int64_t n_experts) {
    const size_t offset = first_expert * host->nb[2], size = n_experts * host->nb[2];
    const char * data = static_cast<const char *>(host->data) + offset;
    if (is_pinned(host)) {
        ggml_backend_tensor_set_async(gpu_.backend, staging, data, offset, size);
    } else {
        uploader_->send_on(gpu_.backend, { staging, offset, data, size, false });
    }
}

void DeviceStore::add_memory(std::map<ggml_backend_buffer_type_t, size_t> & total) const {
    total[gpu_.buft] += device_bytes_;
}

} // namespace lh
