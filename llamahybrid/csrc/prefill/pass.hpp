// A pass takes several ubatches through the model layer by layer. A step is one segment of one ubatch:
//   GPU    ... | ubatch 0 | ubatch 1 | ubatch 2 | ubatch 0, next layer | ...
//   CPU                   | 0's misses | 1's misses | 2's misses
//   PCIe                  | the next layer's experts, once for all
// The ubatches keep their order within every layer, so each sees the keys, values and recurrent state that it would in the ordinary order.
#pragma once

#include "base/inner_checkpoints.hpp"
#include "llama-batch.h"
#include "prefill/loan.hpp"
#include "prefill/misses.hpp"
#include "prefill/room.hpp"
#include "prefill/state_copy.hpp"

struct llama_memory_context_i;

namespace lh {

// What a pass needs of llama.cpp's context.
struct PassContext {
    CpuExperts & experts;
    HybridCache * cache; // the same, or null without a GPU
    ggml_backend_sched_t sched;
    size_t max_nodes;
    std::function<llm_graph_params(const llama_ubatch &, const llama_memory_context_i *)> graph_params;
    std::function<void(llama_io_write_i &, int sequence)> write_checkpoint;
    ggml_backend_buffer_ptr & pinned; // kept from pass to pass, as pinning is slow

    std::map<int, int> gpus() const; // the cache's, by the scheduler's backend
    size_t most_host_bytes() const;  // that the ubatches of a pass may carry
    Room room_on(int backend) const;
};

class Pass {
public:
    static constexpr size_t MOST_UBATCHES = 32;

    explicit Pass(const PassContext & context);
    // Waits for the GPUs, and gives the cache its VRAM back.
    ~Pass();

    bool has_room_for(const llama_ubatch & ubatch) const;
    // The memory must have just been given this ubatch. Its state is copied for each sequence that ends at a wanted position.
    void add(const llama_ubatch & ubatch, const llama_memory_context_i & memory, const std::map<int, std::set<int>> & wanted);
    void start();

    int n_ubatches() const { return int(ubatches_.size()); }
    int n_tokens() const { return n_tokens_; }
    size_t lent_bytes() const;
    const llama_ubatch & ubatch(int index) const { return ubatches_[index].tokens; }
    double share_done() const { return double(n_launched_) / (n_segments() * n_ubatches()); }

    // Whether its last step is the latest to be queued. Its outputs must be queued for reading before the next.
    bool has_outputs_of(int index) const { return n_launched_ == (n_segments() - 1) * n_ubatches() + index + 1; }
    void step();
    llm_graph_result & outputs_of(int index);
    // After the last step.
    void finish(InnerCheckpoints & checkpoints);

private:
    struct Checkpoint {
        int sequence, position;
        StateCopy copy;
        char * staging;
    };
    struct Ubatch {
        llama_ubatch tokens;
        std::unique_ptr<PassGraph> graph;
        std::deque<Checkpoint> checkpoints;
        CutData data = {};
        Transit::Copies copies;
        std::map<int, ggml_backend_event_ptr> delivered, done; // by GPU; null where it has no events
    };

    int n_segments() const { return int(ubatches_[0].graph->cuts().size()) + 1; }
    void find_in_ram(Region & region);
    void borrow(int backend, int gpu);
    size_t share_out_pinned(char * memory);
    void launch(int segment, int index);
    void collect(int segment, int index);
    void deliver(int cut_index, int index);
    void open(int cut_index);

    const PassContext & context_;
    std::map<int, int> gpus_;
    std::map<int, Loan> loans_;
    Transits transits_;
    Scratch scratch_;
    std::vector<ggml_backend_buffer_ptr> host_buffers_;
    std::deque<Ubatch> ubatches_;
    std::map<int, size_t> carried_bytes_; // by backend
    char * inputs_ = nullptr;
    int n_tokens_ = 0, n_outputs_ = 0;
    int n_launched_ = 0, n_collected_ = 0; // steps
    bool has_begun_ = false;
};

size_t bytes_of(const std::map<int, Region> & chunks);

} // namespace lh
