// The cache's memory on one GPU: the slots, the map from experts to slots, and the means to change both.
#pragma once

#include "cache/layout.hpp"
#include "cache/operand_pack.hpp"
#include "cache/uploader.hpp"

#include <map>
#include <memory>
#include <unordered_map>

namespace lh {

class DeviceStore {
public:
    // `max_tokens` is the largest batch whose misses the CPU computes. A dry run allocates nothing.
    DeviceStore(const Layout & layout, int gpu, int max_tokens, bool dry_run, RamCache * ram);

    ggml_backend_t backend() const { return gpu_.backend; }
    ggml_backend_buffer_type_t buft() const { return gpu_.buft; }

    // What the device reads in place of this expert matrix, bias or scale; null if there is nothing.
    ggml_tensor * stand_in(const ggml_tensor * host) const;

    // All the slots for this matrix, of its layer's pool.
    ggml_tensor * bank(const ggml_tensor * host) const { return stand_in(host)->view_src; }

    // I32 [n_used, n_expert, n_layer]. An absent expert maps to the zero slot of its position.
    ggml_tensor * slot_map() const { return map_; }

    // Gives the CPU's op its output: pinned memory that the graph allocator will not hand to others.
    void place_misses(ggml_tensor * misses) const;

    // See OperandPack::bundle.
    MissOp::Operands bundle(ggml_context * ctx, int layer, const MissOp::Operands & operands) const;

    bool is_pinned(const ggml_tensor * host) const;

    // Changes reach the device at flush().
    void map(ExpertId id, int slot);
    // Into its pool's banks, unless others are given.
    void queue_upload(ExpertId id, int slot, bool from_disk, const std::vector<ggml_tensor *> & banks = {});
    void flush(bool in_background);
    // Posts the queued uploads in this many shares, and sends the first.
    void post_uploads(size_t n_shares);
    Uploader & uploader() { return *uploader_; }

    // One expert's matrix, within the GPU and on its compute stream.
    void copy_matrix(ggml_tensor * from, int64_t from_index, ggml_tensor * to, int64_t to_index) const;
    // Fills `staging`, the scheduler's copy of `host` for a large batch.
    void copy_absent(const ggml_tensor * host, ggml_tensor * staging, int64_t first_expert, int64_t n_experts);

    void add_memory(std::map<ggml_backend_buffer_type_t, size_t> & total) const;
    size_t device_bytes() const { return device_bytes_; }

private:
    void create_tensors(int gpu);
    void fill_tensors();
    void write_map();

    const Layout & layout_;
    Gpu gpu_;
    ggml_context_ptr tensors_;
    ggml_backend_buffer_ptr buffer_;
    size_t device_bytes_ = 0;
    std::vector<int> layers_;
    std::unordered_map<const ggml_tensor *, ggml_tensor *> stand_ins_;
    ggml_tensor * map_ = nullptr;
    std::unique_ptr<OperandPack> operand_pack_;

    ggml_backend_buffer_ptr host_map_;
    ggml_backend_buffer_ptr misses_;
    std::vector<size_t> changed_; // offsets into the map
    std::vector<Upload> uploads_;
    std::unique_ptr<UploadFeed> feed_;
    std::unique_ptr<Uploader> uploader_; // last, so that its copies end before the memory goes
};

} // namespace lh
