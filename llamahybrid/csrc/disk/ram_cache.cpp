#include "disk/ram_cache.hpp"

#include "base/log.hpp"
#include "disk/watched_files.hpp"
#include "llama-cparams.h"
#include "llama-model.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace lh {

namespace {

// Enough to keep the disk busy. It is all that a prompt takes from decoding's experts.
constexpr int PROMPT_WINDOW = 32, UPLOAD_WINDOW = 16;

// A read starts at the sector before the matrix.
size_t room_for(const ggml_tensor * matrix) {
    return GGML_PAD(matrix->nb[2], SECTOR) + SECTOR;
}

} // namespace

std::unique_ptr<RamCache> RamCache::of(const llama_model & model, const llama_cparams & cparams, const Policy & policy) {
    const auto on_disk = experts_on_disk(model);
    return on_disk && cparams.ctx_type == LLAMA_CONTEXT_TYPE_DEFAULT ? std::make_unique<RamCache>(model, *on_disk, policy) : nullptr;
}

RamCache::RamCache(const llama_model & model, ExpertsOnDisk & on_disk, const Policy & policy) : model_(model), policy_(policy), layers_(model.hparams.n_layer()) {
    for (size_t index = 0; index < layers_.size(); ++index) {
        const llama_layer & from = model.layers[index];
        Layer layer;
        bool whole = from.ffn_down_exps && from.ffn_down_exps->ne[2] == model.hparams.n_expert;
        for (const ggml_tensor * tensor : { from.ffn_gate_up_exps, from.ffn_gate_exps, from.ffn_up_exps, from.ffn_down_exps }) {
            if (on_disk.matrices.count(tensor)) {
                layer.matrices.push_back({ tensor, on_disk.matrices.at(tensor) });
                layer.slot_bytes += room_for(tensor);
                size_on_disk_ += ggml_nbytes(tensor);
            } else if (tensor) {
                whole = false;
            }
        }
        if (whole && layer.matrices.size() <= MAX_MATRICES) {
            layer.slot_of.assign(model.hparams.n_expert, NO_SLOT);
            layers_[index] = std::move(layer);
        } else if (!layer.matrices.empty()) {
            on_disk.map(); // the hybrid cache may upload them, which no graph shows
        }
    }
    share_out(on_disk.ram_bytes, std::max(1, int(model.devices.size())));
    if (model.no_alloc()) {
        return;
    }
    memory_ = allocate_sectors(size_);
    char * next = memory_.get();
    for (const Layer & layer : layers_) {
        if (layer.slots && !layer.slots->front().memory) {
            for (Slot & slot : *layer.slots) {
                slot.memory = std::exchange(next, next + layer.slot_bytes);
            }
        }
    }
    for (const std::string & path : on_disk.paths) {
        files_.emplace_back(path);
    }
    require_same_files(model);
    reader_ = std::make_unique<DiskReader>();
}

std::string RamCache::failure() const {
    const std::string of_a_read = reader_ ? reader_->failure() : "";
    return of_a_read.empty() ? file_change(model_) : of_a_read;
}

// Half of a pool's slots are for the op to hold, and half for the uploads. Beyond the least for that,
// each pool gets the same share of its experts.
void RamCache::share_out(size_t budget, int n_gpus) {
    const size_t least = 2 * size_t(n_gpus);
    std::map<size_t, size_t> n_experts; // by the size of a slot
    for (const Layer & layer : layers_) {
        if (layer.slot_bytes) {
            n_experts[layer.slot_bytes] += layer.slot_of.size();
        }
    }
    size_t needed = 0, wanted = 0;
    for (auto & [slot_bytes, count] : n_experts) {
        count = std::max(count, least);
        needed += slot_bytes * least;
        wanted += slot_bytes * (count - least);
    }
    if (budget < needed) {
        throw std::runtime_error(format("moe_ram_mib must be at least %.2f for this model", double(needed) / (1 << 20) + 0.005));
    }
    const double share = std::min(1.0, double(budget - needed) / double(std::max<size_t>(wanted, 1)));
    upload_window_ = UPLOAD_WINDOW;
    for (const auto & [slot_bytes, count] : n_experts) {
        std::vector<Slot> & slots = pools_.emplace_back(least + size_t(share * double(count - least)));
        size_ += slots.size() * slot_bytes;
        upload_window_ = std::min(upload_window_, int(slots.size() / least));
        for (Layer & layer : layers_) {
            layer.slots = layer.slot_bytes == slot_bytes ? &slots : layer.slots;
        }
    }
}

int RamCache::layer_of(const ggml_tensor * matrix) const {
    const auto found = std::find_if(layers_.begin(), layers_.end(), [&](const Layer & layer) {
        return std::any_of(layer.matrices.begin(), layer.matrices.end(), [&](const Matrix & each) { return each.tensor == matrix; });
    });
    return found == layers_.end() ? -1 : int(found - layers_.begin());
}

int RamCache::op_window(int layer) const {
    const int half = int(layers_[layer].slots->size() / 2);
    return policy_.in_prompt() ? std::min(half, PROMPT_WINDOW) : half;
}

void RamCache::hold(ExpertId id, int n_uses) {
    if (has(id)) {
        for (Read & read : slot_of(id).reads) {
            reader_->hurry(read);
        }
    } else {
        start_reading(id, /* urgent */ true);
        ++n_misses_;
    }
    Slot & slot = slot_of(id);
    ++slot.n_holds;
    if (n_uses > 0 && !policy_.in_prompt()) {
        slot.decoded = true;
        slot.rank = ++clock_;
    } else if (!slot.decoded) {
        slot.rank = std::max<uint64_t>(slot.rank, n_uses);
    }
}

const char * RamCache::data(ExpertId id, const ggml_tensor * matrix) {
    const std::vector<Matrix> & matrices = layers_[id.layer].matrices;
    const auto found = std::find_if(matrices.begin(), matrices.end(), [&](const Matrix & each) { return each.tensor == matrix; });
    Read & read = slot_of(id).reads[found - matrices.begin()];
    reader_->wait(read);
    return read.to + read.size - matrix->nb[2];
}

void RamCache::release(ExpertId id) {
    --slot_of(id).n_holds;
}

void RamCache::expect(ExpertId id) {
    if (!has(id)) {
        start_reading(id, /* urgent */ false);
    }
    slot_of(id).decoded = true;
    slot_of(id).rank = ++clock_;
}

void RamCache::warm() {
    std::vector<std::pair<float, ExpertId>> best;
    for (int layer = 0; layer < int(layers_.size()); ++layer) {
        for (int expert = 0; expert < int(layers_[layer].slot_of.size()); ++expert) {
            if (const float score = policy_.score({ layer, expert }); score > 0 && !in_vram({ layer, expert })) {
                best.push_back({ score, { layer, expert } });
            }
        }
    }
    std::stable_sort(best.begin(), best.end(), [](const auto & a, const auto & b) { return a.first > b.first; });
    std::map<const std::vector<Slot> *, size_t> n_taken;
    for (size_t place = 0; place < best.size(); ++place) {
        const ExpertId id = best[place].second;
        if (const auto * slots = layers_[id.layer].slots; n_taken[slots]++ < slots->size()) {
            expect(id);
            slot_of(id).rank = best.size() - place;
        }
    }
    clock_ = best.size();
}

// A free slot; then a copy of what VRAM has; then a prompt's least used; then decoding's least recent.
// A prompt spares the copies, as it claims their slots in VRAM. A pass spares the layer that it is in.
int RamCache::least_needed(int layer) const {
    const std::vector<Slot> & slots = *layers_[layer].slots;
    const auto need = [&](const Slot & slot) {
        const bool taken = slot.tenant.layer >= 0;
        return std::tuple(slot.n_holds > 0, in_pass && slot.tenant.layer == layer, taken, taken && (policy_.in_prompt() || !in_vram(slot.tenant)), slot.decoded, slot.rank);
    };
    return int(std::min_element(slots.begin(), slots.end(), [&](const Slot & a, const Slot & b) { return need(a) < need(b); }) - slots.begin());
}

void RamCache::start_reading(ExpertId id, bool urgent) {
    Layer & layer = layers_[id.layer];
    layer.slot_of[id.expert] = least_needed(id.layer);
    Slot & slot = slot_of(id);
    GGML_ASSERT(slot.n_holds == 0);
    for (Read & read : slot.reads) {
        reader_->cancel(read);
    }
    if (const ExpertId evicted = std::exchange(slot.tenant, id); evicted.layer >= 0) {
        layers_[evicted.layer].slot_of[evicted.expert] = NO_SLOT;
    }
    slot.decoded = false;
    slot.rank = 0;
    char * to = slot.memory;
    for (size_t i = 0; i < layer.matrices.size(); ++i) {
        const auto & [tensor, place] = layer.matrices[i];
        const uint64_t start = place.offset + id.expert * tensor->nb[2], lead = start % SECTOR;
        slot.reads[i] = { &files_[place.file], start - lead, size_t(lead) + tensor->nb[2], std::exchange(to, to + room_for(tensor)) };
        reader_->post(slot.reads[i], urgent);
    }
}

} // namespace lh
