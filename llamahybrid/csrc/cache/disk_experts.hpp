// Experts on disk, without a cache in VRAM. It keeps scores all the same, for the profile that warms the RAM.
#pragma once

#include "cache/cpu_experts.hpp"
#include "cache/profile_keeper.hpp"
#include "disk/ram_cache.hpp"

namespace lh {

class DiskExperts : public CpuExperts {
public:
    DiskExperts(const llama_model & model, const llama_cparams & cparams, const std::string & profile_path);

    void begin_ubatch(const llama_ubatch & ubatch, uint32_t n_outputs) override;
    bool end_ubatch() override;
    bool gains_by_passes() const override { return ram_ != nullptr; }
    void begin_pass(int n_tokens, int n_outputs) override;
    void end_pass() override;
    RamCache * ram_cache() const override { return ram_.get(); }

private:
    void begin_batch(int n_tokens, int n_outputs);
    void end_batch();
    void routed(int layer, const MissOp::Operand & ids) override;

    Policy policy_;
    std::unique_ptr<RamCache> ram_;
    std::unique_ptr<ProfileKeeper> profile_;
    std::vector<std::vector<int32_t>> routed_; // this batch's experts, by layer
    std::vector<int> n_used_;
};

} // namespace lh
