#include "prefill/transit.hpp"

#include "prefill/loan.hpp"

#include <algorithm>
#include <utility>

namespace lh {

Transit::Transit(HybridCache & cache, int gpu) : cache_(cache), layout_(cache.layout()), store_(*cache.store(gpu)) {
    size_t n_tensors = 0;
    for (int layer = 0; layer < int(layout_.layers.size()); ++layer) {
        if (const auto & parts = layout_.layers[layer].parts; !parts.empty() && layout_.gpu_of_layer(layer) == gpu) {
            largest_.resize(std::max(largest_.size(), parts.size()));
            for (size_t part = 0; part < parts.size(); ++part, ++n_tensors) {
                largest_[part] = std::max(largest_[part], parts[part]->nb[2]);
            }
        }
    }
    tensors_.reset(ggml_init({ n_tensors * ggml_tensor_overhead(), nullptr, /* no_alloc */ true }));
}

ggml_tensor * Transit::stand_in(int layer, const ggml_tensor * host) {
    const std::vector<ggml_tensor *> & parts = layout_.layers[layer].parts;
    const auto [found, is_new] = layers_.try_emplace(layer, Layer{ int(layers_.size() % sets_.size()), {} });
    for (size_t part = 0; is_new && part < parts.size(); ++part) {
        ggml_tensor * bank = ggml_new_tensor_3d(tensors_.get(), parts[part]->type, parts[part]->ne[0], parts[part]->ne[1], layout_.n_expert + layout_.n_used);
        // Until bind(), these only tell the scheduler which GPU has it.
        bank->buffer = store_.bank(parts[part])->buffer;
        bank->data = store_.bank(parts[part])->data;
        found->second.banks.push_back(ggml_format_name(bank, "transit.%s", parts[part]->name));
    }
    return found->second.banks.at(std::find(parts.begin(), parts.end(), host) - parts.begin());
}

// The zero slots follow, as in a pool of the cache.
size_t Transit::part_bytes(size_t part, int capacity) const {
    return largest_[part] * (capacity + layout_.n_used + 1);
}

size_t Transit::bytes_for(int capacity) const {
    size_t bytes = 0;
    for (size_t part = 0; part < largest_.size(); ++part) {
        bytes += sets_.size() * part_bytes(part, capacity);
    }
    return bytes;
}

std::vector<Region *> Transit::regions_for(int capacity) {
    capacity_ = capacity;
    std::vector<Region *> regions;
    for (Set & set : sets_) {
        set.regions.resize(largest_.size());
        for (size_t part = 0; part < largest_.size(); ++part) {
            set.regions[part].size = part_bytes(part, capacity);
            regions.push_back(&set.regions[part]);
        }
    }
    return regions;
}

void Transit::bind() {
    for (const auto & [index, layer] : layers_) {
        for (size_t part = 0; part < layer.banks.size(); ++part) {
            ggml_tensor * bank = layer.banks[part];
            const Region & region = sets_[layer.set].regions[part];
            bank->ne[2] = capacity_ + layout_.n_used;
            bank->nb[3] = bank->nb[2] * bank->ne[2];
            bank->buffer = region.lender;
            bank->data = region.base;
        }
    }
}

void Transit::clear(int layer) {
    for (const ggml_tensor * bank : layers_.at(layer).banks) {
        ggml_tensor whole = *bank;
        whole.nb[3] = whole.nb[2] * ++whole.ne[2];
        const size_t from = is_overread(bank) ? 0 : capacity_ * bank->nb[2];
        ggml_backend_tensor_memset(&whole, 0, from, ggml_nbytes(&whole) - from);
    }
}

double Transit::expert_gb(int layer) const {
    return double(layout_.pools[layout_.layers[layer].pool].expert_bytes) / 1e9;
}

void Transit::upload(int layer, int expert) {
    Set & set = set_of(layer);
    cache_.upload({ layer, expert }, layers_.at(layer).banks, set.slot_of[expert] = set.n_taken++);
    set.load.pcie += expert_gb(layer) / cache_.rates().pcie_gbps;
}

void Transit::open(int layer, int n_tokens) {
    Set & set = set_of(layer);
    if (std::exchange(set.pool, layout_.layers[layer].pool) != layout_.layers[layer].pool) {
        clear(layer);
    }
    set.slot_of.assign(layout_.n_expert, NO_SLOT);
    set.n_uses.assign(layout_.n_expert, 0);
    set.routed.clear();
    set.n_taken = 0;
    // Until the first ubatch has been routed, the CPU has nothing to do.
    set.load = { 0, gpu_seconds(cache_.layer_flops() * n_tokens, cache_.rates()), 0 };
    if (!cache_.is_on_disk(layer)) {
        const int most = capacity_ == layout_.n_expert ? capacity_ : capacity_ / 8; // a wrong guess then takes another's slot
        for (const int expert : cache_.policy().absent(layer)) {
            if (set.n_taken < most && set.load.pcie + expert_gb(layer) / cache_.rates().pcie_gbps <= set.load.cpu) {
                upload(layer, expert);
            }
        }
        store_.post_uploads(1);
    }
}

Transit::Copies Transit::route(int layer, const int32_t * ids, int n_used, const Turn & turn) {
    Set & set = set_of(layer);
    std::vector<int> n_now(layout_.n_expert);
    for (const int32_t * id = ids; id < ids + n_used * turn.n_tokens; ++id) {
        ++n_now[*id];
        ++set.n_uses[*id];
    }
    set.routed.insert(set.routed.end(), ids, ids + n_used * turn.n_tokens);
    if (turn.index + 1 == turn.n_ubatches && !set.routed.empty()) {
        cache_.policy().count(layer, set.routed.data(), n_used, int(set.routed.size()) / n_used);
    }

    // The later ubatches are expected to choose as the earlier ones did.
    const int n_seen = turn.n_before + turn.n_tokens, n_later = turn.n_ubatches - turn.index - 1;
    const double to_come = double(turn.n_in_pass - n_seen) / std::max(1, n_seen);
    const auto cpu_cost = [&](int expert, double share) {
        const double n_uses = set.n_uses[expert] * share;
        return expert_gb(layer) * cpu_seconds_per_gb(n_now[expert] + n_uses, (n_now[expert] > 0) + std::min<double>(n_uses, n_later), cache_.rates());
    };
    std::vector<int> wanted;
    for (int expert = 0; expert < layout_.n_expert; ++expert) {
        if (n_now[expert] > 0 && set.slot_of[expert] == NO_SLOT) {
            wanted.push_back(expert);
        }
    }
    std::stable_sort(wanted.begin(), wanted.end(), [&](int a, int b) { return cpu_cost(a, to_come) > cpu_cost(b, to_come); });

    const int32_t * cached = cache_.policy().slots_of(layer);
    std::vector<double> costs;
    for (const int expert : wanted) {
        if (cached[expert] == NO_SLOT) {
            costs.push_back(cpu_cost(expert, to_come));
        }
    }
    const bool pinned = store_.is_pinned(layout_.layers[layer].parts[0]);
    set.load.gpu = gpu_seconds(cache_.layer_flops() * turn.n_in_pass, cache_.rates());
    int n_to_upload = n_worth_uploading(costs, expert_gb(layer) / cache_.rates().pcie_gbps, set.load, pinned);

    Copies copies;
    for (const int expert : wanted) {
        if (set.n_taken < capacity_ && cached[expert] != NO_SLOT) {
            copies.emplace_back(cached[expert], set.slot_of[expert] = set.n_taken++);
        } else if (set.n_taken < capacity_ && n_to_upload-- > 0) {
            upload(layer, expert);
        } else {
            set.load.cpu += cpu_cost(expert, 0);
        }
    }
    // Staging holds this thread up, so it is spread over the turns that pass before the GPU needs the experts.
    store_.post_uploads(pinned ? 1 : std::max(1, n_later));
    return copies;
}

void Transit::copy_from_cache(int layer, const Copies & copies) {
    const std::vector<ggml_tensor *> & parts = layout_.layers[layer].parts, & banks = layers_.at(layer).banks;
    for (const auto & [from, to] : copies) {
        for (size_t part = 0; part < parts.size(); ++part) {
            store_.copy_matrix(store_.bank(parts[part]), from, banks[part], to);
        }
    }
}

void Transit::keep_best(int layer) {
    const std::vector<ggml_tensor *> & parts = layout_.layers[layer].parts, & banks = layers_.at(layer).banks;
    for (const Swap & swap : cache_.policy().keep_best(layer, slots_of(layer))) {
        for (size_t part = 0; part < parts.size(); ++part) {
            store_.copy_matrix(banks[part], slots_of(layer)[swap.in.expert], store_.bank(parts[part]), swap.slot);
        }
    }
}

} // namespace lh
