#include "cache/disk_experts.hpp"

#include "llama-batch.h"
#include "llama-model.h"
#include "llamahybrid.h"

#include <algorithm>
#include <numeric>

namespace lh {

namespace {

Policy without_slots(const llama_hparams & hparams) {
    Pool all{ std::vector<int>(hparams.n_layer_all), 0, 1 };
    std::iota(all.layers.begin(), all.layers.end(), 0);
    return Policy(int(hparams.n_layer_all), int(hparams.n_expert), { all }, 0);
}

} // namespace

DiskExperts::DiskExperts(const llama_model & model, const llama_cparams & cparams, const std::string & profile_path) :
    policy_(without_slots(model.hparams)),
    ram_(RamCache::of(model, cparams, policy_)),
    routed_(model.hparams.n_layer_all),
    n_used_(routed_.size()) {
    if (ram_ && !model.no_alloc() && !profile_path.empty()) {
        profile_ = std::make_unique<ProfileKeeper>(profile_path, ProfileShape{ int(routed_.size()), int(model.hparams.n_expert) });
        if (auto scores = profile_->load()) {
            policy_.start_from(std::move(*scores));
            ram_->warm();
        }
    }
}

void DiskExperts::begin_ubatch(const llama_ubatch & ubatch, uint32_t n_outputs) {
    begin_batch(int(ubatch.n_tokens), int(n_outputs));
}

void DiskExperts::begin_pass(int n_tokens, int n_outputs) {
    begin_batch(std::max<int>(n_tokens, LH_OFFLOAD_BATCH), n_outputs); // a prompt, however short its last pass
    ram_->in_pass = true;
}

void DiskExperts::end_pass() {
    ram_->in_pass = false;
    end_batch();
}

void DiskExperts::begin_batch(int n_tokens, int n_outputs) {
    policy_.begin_batch(n_tokens, n_outputs);
    for (std::vector<int32_t> & ids : routed_) {
        ids.clear();
    }
}

void DiskExperts::routed(int layer, const MissOp::Operand & ids) {
    n_used_[layer] = int(ids.ne[0]);
    ids.append_ids(routed_[layer]);
}

bool DiskExperts::end_ubatch() {
    if (disk_has_failed()) {
        return false;
    }
    end_batch();
    return true;
}

void DiskExperts::end_batch() {
    for (int layer = 0; layer < int(routed_.size()); ++layer) {
        if (!routed_[layer].empty()) {
            policy_.count(layer, routed_[layer].data(), n_used_[layer], int(routed_[layer].size()) / n_used_[layer]);
        }
    }
    policy_.end_batch();
    if (profile_ && ram_->failure().empty()) {
        profile_->update(policy_.scores());
    }
}

} // namespace lh
