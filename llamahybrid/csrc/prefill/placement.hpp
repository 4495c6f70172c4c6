// Where the tensors of a ubatch's graph go, when the ubatches of a pass take turns segment by segment.
// Those that live within one segment are scratch, which all the ubatches share. The others are carried, in memory of the ubatch's own.
#pragma once

#include "ggml-backend.h"

#include <map>
#include <unordered_map>
#include <vector>

namespace lh {

// A piece of memory that is sized first, and found later.
struct Region {
    size_t size = 0;
    ggml_backend_buffer_t buffer = nullptr;
    char * base = nullptr;
    ggml_backend_buffer_t lender = nullptr; // on a GPU: the same buffer as the cache has it, for weights
};

// By the scheduler's backend. A GPU's comes in chunks, as the memory that the cache lends is not in one piece.
using Scratch = std::map<int, std::map<int, Region>>;

class Placement {
public:
    // The host reads or writes this tensor just before this segment.
    struct Exchanged {
        ggml_tensor * tensor;
        int segment;
    };

    // `starts` has each segment's first node in the scheduler's split graph. It enlarges `scratch` as far as this graph needs.
    Placement(ggml_backend_sched_t sched, std::vector<int> starts, const std::vector<Exchanged> & exchanged, Scratch & scratch, bool dry_run);

    // Gives their addresses to the tensors whose regions have been found since the last call.
    void bind();

    std::map<int, Region> & carried() { return carried_; } // by backend
    // Of that, the bytes that grow with the context: tensors with a column for each of its cells.
    size_t mask_bytes(int backend, int64_t n_cells) const;

    // For the tensors that outlive the graph, such as a layer's KV cache.
    int last_segment_using(const ggml_tensor * state) const;
    // Then a later ubatch might change it while an earlier one has yet to read it.
    bool changes_across_segments(const ggml_tensor * except) const;
    // The inputs are set before a GPU's memory is found.
    bool has_inputs_on_a_gpu() const { return has_inputs_on_a_gpu_; }

private:
    struct Life {
        int first, last; // nodes
        int backend = -1;
        bool is_written = false;
    };
    struct Home {
        Region * region;
        size_t offset;
        std::vector<ggml_tensor *> views;
    };

    int segment_of(int node) const;
    bool is_carried(const ggml_tensor * tensor) const;
    void use(ggml_tensor * tensor, int node);
    void find_lives(ggml_backend_sched_t sched, const std::vector<Exchanged> & exchanged);
    void place_carried(ggml_backend_sched_t sched);
    void place_scratch(ggml_backend_sched_t sched, Scratch & scratch, bool dry_run);

    std::vector<int> starts_;
    std::vector<ggml_tensor *> tensors_; // all of the graph's, once each
    std::unordered_map<const ggml_tensor *, Life> lives_, states_;
    std::unordered_map<ggml_tensor *, Home> unbound_;
    std::map<int, Region> carried_;
    bool has_inputs_on_a_gpu_ = false;
};

bool computes_in_host_memory(ggml_backend_sched_t sched, int backend);

} // namespace lh
