// The experts that are in RAM, when the rest stay on disk. It keeps those that decoding used last.
// One thread at a time uses it. Which experts have a slot depends on the calls alone, never on timing.
#pragma once

#include "disk/disk_reader.hpp"
#include "disk/experts_on_disk.hpp"
#include "policy/policy.hpp"

#include <array>

struct llama_cparams;

namespace lh {

class RamCache {
public:
    // Null unless the model has experts on disk, and this context runs them. `policy` must outlive it.
    static std::unique_ptr<RamCache> of(const llama_model & model, const llama_cparams & cparams, const Policy & policy);
    RamCache(const llama_model & model, ExpertsOnDisk & on_disk, const Policy & policy);

    // The layer that has this matrix; -1 if it is not here.
    int layer_of(const ggml_tensor * matrix) const;

    // How many of a layer's experts the CPU's op may hold at once, and how many each GPU's uploads may.
    int op_window(int layer) const;
    int upload_window() const { return upload_window_; }

    bool has(ExpertId id) const { return layers_[id.layer].slot_of[id.expert] != NO_SLOT; }
    // Starts to read it, unless it is here, and keeps it until release(). An upload has no uses.
    void hold(ExpertId id, int n_uses);
    // Waits for the read.
    const char * data(ExpertId id, const ggml_tensor * matrix);
    void release(ExpertId id);

    // These read while the disk is idle: an expert that has left VRAM, and the profile's best that are not in it.
    void expect(ExpertId id);
    void warm();

    // Of a read or a file since the load, or empty. After one, no result is to be trusted.
    std::string failure() const;

    size_t size() const { return size_; }
    size_t size_on_disk() const { return size_on_disk_; }
    uint64_t bytes_read() const { return reader_ ? reader_->bytes_read() : 0; }
    uint64_t n_misses() const { return n_misses_; }
    bool in_graph = false; // some layer's op reads from it
    bool in_pass = false;  // a layer's experts will be used again at once, by the next ubatch

private:
    static constexpr size_t MAX_MATRICES = 3;

    struct Slot {
        char * memory = nullptr;
        ExpertId tenant;
        int n_holds = 0;
        bool decoded = false; // else only a prompt or an upload has used it
        uint64_t rank = 0;    // the time of its last use in decoding, or its uses in a prompt
        std::array<Read, MAX_MATRICES> reads;
    };
    struct Matrix {
        const ggml_tensor * tensor;
        ExpertsOnDisk::Place place;
    };
    struct Layer {
        std::vector<Matrix> matrices; // none where it is not here
        size_t slot_bytes = 0;        // layers with the same share their slots
        std::vector<Slot> * slots = nullptr;
        std::vector<int32_t> slot_of;
    };

    void share_out(size_t budget, int n_gpus);
    bool in_vram(ExpertId id) const { return policy_.slots_of(id.layer)[id.expert] != NO_SLOT; }
    Slot & slot_of(ExpertId id) { return (*layers_[id.layer].slots)[layers_[id.layer].slot_of[id.expert]]; }
    int least_needed(int layer) const;
    void start_reading(ExpertId id, bool urgent);

    const llama_model & model_;
    const Policy & policy_;
    std::vector<Layer> layers_;
    std::deque<std::vector<Slot>> pools_;
    size_t size_ = 0, size_on_disk_ = 0;
    int upload_window_ = 0;
    uint64_t clock_ = 0;
    std::atomic<uint64_t> n_misses_{ 0 };
    HugePages memory_;
    std::deque<DirectFile> files_;
    std::unique_ptr<DiskReader> reader_; // last, so that its reads end before their memory goes
};

} // namespace lh
