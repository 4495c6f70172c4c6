// Decides which of a context's batches run layer by layer, and runs them in place of llama_decode's own order.
#pragma once

#include "base/ubatch_cuts.hpp"
#include "ggml-cpp.h"
#include "llama-memory.h"
#include "llamahybrid.h"
#include "prefill/room.hpp"

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

class llama_batch_allocr;
class llm_graph_result;

namespace lh {

struct PassContext;

// What begins a sequence's saved state. llama-context.cpp defines it.
uint32_t state_magic();

// A batch that runs in passes. llama_decode goes through its ubatches as usual, and asks for each one's outputs.
class BatchInPasses : public llama_memory_context_i {
public:
    // Null, with a status, if it has failed or been stopped. The memory is then as it was before the batch, or else without its sequences.
    virtual llm_graph_result * run(ggml_status & status) = 0;
};

class Passes {
public:
    // How llama.cpp is to split a batch, for as long as this lives.
    struct Splitting {
        bool in_passes;
        uint32_t n_ubatch;
        std::map<int, std::set<int>> checkpoints;
        UbatchCuts cuts;
        uint32_t pass_size = 0; // a pass ends sooner if it runs out of room
    };

    explicit Passes(llama_context & ctx) : ctx_(ctx) {}

    // Finds out whether the model and the cache allow passes, whenever the context reserves its graphs.
    void survey(const llama_memory_context_i * full_memory);
    lh_pass_facts facts() const;

    // A batch that wants more logits than this runs as a pass, so the context's own buffer need have no room for them.
    uint32_t outputs_to_reserve(uint32_t n_tokens) const;
    // The most RAM that a pass takes.
    size_t host_bytes() const { return sizes_ ? sizes_->host_bytes : 0; }

    Splitting splitting_of(const llama_batch_allocr & batch);
    // Returns `memory` itself for an ordinary batch.
    llama_memory_context_ptr take_over(llama_memory_context_ptr memory, const llama_batch_allocr & batch, const Splitting & splitting);

    lh_pass_watcher watcher = {};

private:
    class Batch;
    struct Need {
        Room room;
        double scratch, carried, masks; // for a token at the end of a full context; it carries the masks too
    };
    struct Sizes {
        double most_tokens;      // that the cache can lend a ubatch the buffers for
        double tokens_per_logit; // whose buffers take as much as one token's logits
        size_t host_bytes;
        std::vector<Need> needs; // of each backend
    };

    bool lends() const { return sizes_ && sizes_->tokens_per_logit > 0; }
    PassContext pass_context();
    std::optional<Sizes> measure(const llama_memory_context_i * full_memory);
    uint32_t pass_size(uint32_t n_tokens, uint32_t n_outputs, uint32_t n_cells) const;
    uint32_t ubatch_size(uint32_t n_tokens, uint32_t n_outputs) const;
    void use_batch_threads();

    llama_context & ctx_;
    std::optional<Sizes> sizes_;
    ggml_backend_buffer_ptr pinned_;
    uint64_t n_passes_ = 0, lent_bytes_ = 0;
};

} // namespace lh
