#include "prefill/passes.hpp"

#include "base/failure.hpp"
#include "cache/factory.hpp"
#include "cpu/cpu_backend.hpp"
#include "llama-context.h"
#include "llama-model.h"
#include "prefill/pass.hpp"
#include "prefill/undo.hpp"
#include "prompt_cache/context_memory.hpp"

#include <algorithm>
#include <stdexcept>

namespace lh {

namespace {

// With fewer, the CPU and PCIe wait longer for a layer's first routing. With more, the GPU's tiles are narrow, and the CPU reads its experts more often.
constexpr uint32_t USUAL_UBATCHES = 4;
constexpr uint32_t LEAST_USUAL_UBATCH = 512, LARGEST_UBATCH = 2048, TILE = 128;
constexpr uint32_t LEAST_USEFUL_UBATCH = 256; // that a cache must be able to lend the buffers for
constexpr uint32_t SHARED_BATCH = 2048; // about a second
constexpr double UBATCH_SHARE = 0.25; // of a pool, that one ubatch's buffers may take
constexpr double TRANSIT_SHARE = 0.6; // of a pool, within which half of two layers must fit

uint32_t divide_up(uint32_t dividend, uint32_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

// Cuts each stretch between two cuts into nearly equal parts, of whole tiles.
void even_out(std::vector<bool> & is_last, uint32_t most) {
    for (uint32_t start = 0, end = 1; end <= is_last.size(); ++end) {
        if (end == is_last.size() || is_last[end - 1]) {
            const uint32_t part = std::min(most, divide_up(divide_up(end - start, divide_up(end - start, most)), TILE) * TILE);
            for (start += part; start < end; start += part) {
                is_last[start - 1] = true;
            }
            start = end;
        }
    }
}

} // namespace

class Passes::Batch final : public BatchInPasses {
public:
    Batch(Passes & owner, llama_memory_context_ptr memory, const llama_batch_allocr & batch, const Splitting & splitting) :
        owner_(owner), ctx_(owner.ctx_), context_(owner.pass_context()), memory_(std::move(memory)), checkpoints_(splitting.checkpoints),
        n_tokens_(int(batch.get_n_tokens())), pass_size_(int(splitting.pass_size)), undo_(ctx_, batch) {}

    bool apply() override { return true; }
    llama_memory_status get_status() const override { return LLAMA_MEMORY_STATUS_SUCCESS; }
    const llama_ubatch & get_ubatch() const override { return pass_ ? ubatches_[index_] : memory_->get_ubatch(); }

    bool next() override {
        if (++index_ < pass_->n_ubatches()) {
            return true;
        }
        logging_failure([&] { pass_->finish(*ctx_.inner_checkpoints); }); // which costs only the checkpoints
        n_done_ += pass_->n_tokens();
        pass_.reset();
        return n_done_ < n_tokens_;
    }

    llm_graph_result * run(ggml_status & status) override {
        status = GGML_STATUS_FAILED;
        try {
            if (logging_failure([&] { run_to_outputs(); })) {
                status = GGML_STATUS_SUCCESS;
                return &pass_->outputs_of(index_);
            }
        } catch (const Stopped & stopped) {
            status = stopped.status;
        }
        pass_.reset();
        undo_.apply();
        ctx_.inner_checkpoints->taken.clear();
        return nullptr;
    }

private:
    void run_to_outputs() {
        if (!pass_) {
            begin_pass();
        }
        while (!pass_->has_outputs_of(index_)) {
            const lh_pass_watcher & watcher = owner_.watcher;
            if (watcher.go_on && !watcher.go_on(watcher.user, n_done_ + int(pass_->share_done() * pass_->n_tokens()))) {
                throw Stopped{ GGML_STATUS_ABORTED };
            }
            pass_->step();
            if (context_.experts.disk_has_failed()) {
                throw Stopped{ GGML_STATUS_FAILED };
            }
        }
    }

    void begin_pass() {
        if (n_done_ == 0 && (owner_.watcher.go_on || ctx_.abort_callback)) {
            undo_.save_states();
        }
        ctx_.gf_res_prev_active = nullptr; // the context's scheduler forgets its graph
        owner_.use_batch_threads();
        pass_.emplace(context_);
        ubatches_.clear();
        index_ = 0;
        do {
            if (!memory_->apply()) {
                throw std::runtime_error("failed to apply memory context");
            }
            pass_->add(ubatches_.emplace_back(memory_->get_ubatch()), *memory_, checkpoints_);
        } while (memory_->next() && pass_->n_tokens() < pass_size_ && pass_->has_room_for(memory_->get_ubatch()));
        pass_->start();
        ++owner_.n_passes_;
        owner_.lent_bytes_ = pass_->lent_bytes();
    }

    Passes & owner_;
    llama_context & ctx_;
    const PassContext context_;
    const llama_memory_context_ptr memory_;
    const std::map<int, std::set<int>> checkpoints_;
    const int n_tokens_, pass_size_;
    Undo undo_;
    std::deque<llama_ubatch> ubatches_; // of the pass; llama_decode still reads one after a failure
    std::optional<Pass> pass_;
    int index_ = 0, n_done_ = 0;
};

PassContext Passes::pass_context() {
    auto & experts = dynamic_cast<CpuExperts &>(*ctx_.moe_cache);
    const auto graph_params = [this](const llama_ubatch & ubatch, const llama_memory_context_i * memory) {
        llm_graph_params params = ctx_.graph_params(nullptr, ubatch, memory, LLM_GRAPH_TYPE_DEFAULT);
        params.n_outputs = uint32_t(std::count_if(ubatch.output, ubatch.output + ubatch.n_tokens, [](int8_t output) { return output != 0; }));
        return params;
    };
    const auto write_checkpoint = [this](llama_io_write_i & io, llama_seq_id sequence) {
        const uint32_t magic = state_magic();
        io.write(&magic, sizeof(magic));
        io.write(&sequence, sizeof(sequence));
        ctx_.state_seq_write_data(io, sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    };
    return { experts, dynamic_cast<HybridCache *>(&experts), ctx_.sched.get(), ctx_.graph_max_nodes(), graph_params, write_checkpoint, pinned_ };
}

void Passes::use_batch_threads() {
    LH_CPU_FUNCTION(ggml_backend_cpu_set_threadpool)(ctx_.backend_cpu, ctx_.threadpool_batch);
    for (const auto & [backend, set_n_threads] : ctx_.set_n_threads_fns) {
        set_n_threads(backend, ctx_.cparams.n_threads_batch);
    }
}

void Passes::survey(const llama_memory_context_i * full_memory) {
    const llama_cparams & params = ctx_.cparams;
    const auto * experts = dynamic_cast<const CpuExperts *>(ctx_.moe_cache.get());
    const bool is_plain = full_memory && params.ctx_type == LLAMA_CONTEXT_TYPE_DEFAULT && !params.embeddings && !params.cb_eval && !params.training;
    const bool might_gain = is_plain && experts && experts->gains_by_passes() && params.n_batch > params.n_ubatch && params.n_ubatch >= LH_OFFLOAD_BATCH;
    sizes_ = might_gain ? measure(full_memory) : std::nullopt;
    ctx_.inner_checkpoints = !sizes_ ? nullptr : ctx_.inner_checkpoints ? ctx_.inner_checkpoints : std::make_shared<InnerCheckpoints>();
}

// By the graph of one ubatch at the end of a full context.
std::optional<Passes::Sizes> Passes::measure(const llama_memory_context_i * full_memory) {
    const llama_cparams & params = ctx_.cparams;
    llama_batch_allocr batch(ctx_.model.hparams.n_pos_per_embd());
    llama_ubatch ubatch = batch.ubatch_reserve(divide_up(params.n_ubatch, params.n_seq_max), params.n_seq_max);
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        ubatch.n_seq_id[i] = 1;
        ubatch.seq_id[i] = &ubatch.seq_id_unq[i / ubatch.n_seq_tokens];
        ubatch.output[i] = i + 1 == ubatch.n_tokens;
    }
    const PassContext context = pass_context();
    const std::map<int, int> gpus = context.gpus();
    Transits transits;
    for (const auto & [backend, gpu] : gpus) {
        transits.try_emplace(gpu, *context.cache, gpu);
    }
    Scratch scratch;
    PassGraph graph(context.graph_params(ubatch, full_memory), context.max_nodes, context.experts, transits, scratch, /* dry_run */ true);
    ggml_backend_sched_reset(context.sched);
    if (!graph.is_regular() || graph.placement().has_inputs_on_a_gpu() || graph.placement().changes_across_segments(ctx_.layer_inp_dev)) {
        return std::nullopt;
    }

    // A sliding window, for one, is sized for the context's own ubatches. And without a GPU, larger ones would only take more RAM.
    const ContextMemory memory(&ctx_);
    const bool takes_any_size = !gpus.empty() && memory.has_blocks() && !(memory.needs_checkpoints() && llama_model_n_swa(&ctx_.model) > 0);
    Sizes sizes = { double(takes_any_size ? std::max(LARGEST_UBATCH, params.n_ubatch) : params.n_ubatch), 0, 0, {} };
    double host_carried = 0, host_scratch = 0; // for a token
    for (const auto & [backend, chunks] : scratch) {
        const double shared = double(bytes_of(chunks)) / ubatch.n_tokens, carried = double(graph.placement().carried()[backend].size) / ubatch.n_tokens;
        const double masks = double(graph.placement().mask_bytes(backend, params.n_ctx_seq)) / ubatch.n_tokens;
        sizes.needs.push_back({ context.room_on(backend), shared, carried, masks });
        if (const auto found = gpus.find(backend); found != gpus.end()) {
            const double pool = double(Loan(*context.cache, found->second).most_bytes());
            if (double(transits.at(found->second).bytes_for(context.cache->layout().n_slots_for_prefill())) > pool * TRANSIT_SHARE) {
                return std::nullopt;
            }
            sizes.most_tokens = std::min(sizes.most_tokens, pool * UBATCH_SHARE / (shared + carried));
            sizes.tokens_per_logit = std::max(sizes.tokens_per_logit, double(ctx_.model.vocab.n_tokens() * sizeof(float)) / (shared + carried));
        } else if (computes_in_host_memory(context.sched, backend)) {
            host_carried += carried;
            host_scratch += gpus.empty() ? 0 : shared; // or it is the context's own buffer
        } else if (shared + carried > 0) { // a GPU that has no cache to borrow from
            return std::nullopt;
        }
    }
    const double row = gpus.empty() ? 0 : double(ctx_.model.hparams.n_embd * sizeof(float)); // pinned, to and from the CPU's op
    sizes.host_bytes = size_t(std::min(host_carried * params.n_batch, double(context.most_host_bytes())) + row * params.n_batch +
                              (host_scratch + row) * std::min<double>(sizes.most_tokens, params.n_batch));
    return sizes.most_tokens >= std::min(params.n_ubatch, LEAST_USEFUL_UBATCH) ? std::optional(sizes) : std::nullopt;
}

lh_pass_facts Passes::facts() const {
    const llama_cparams & params = ctx_.cparams;
    const uint32_t shared = sizes_ ? std::max(params.n_ubatch, lends() ? SHARED_BATCH : 0) : params.n_batch;
    return { sizes_.has_value(), int(std::min(shared, params.n_batch)), n_passes_, lent_bytes_ };
}

uint32_t Passes::outputs_to_reserve(uint32_t n_tokens) const {
    const uint32_t usual = lh::outputs_to_reserve(ctx_.moe_cache.get(), ctx_.cparams, n_tokens);
    return lends() ? std::min(usual, std::max<uint32_t>(LH_OFFLOAD_BATCH, ctx_.cparams.n_seq_max)) : usual;
}

// A batch that ends with so many cells in use takes the fewest passes that fit, and equal ones, as a short pass waits for its uploads.
uint32_t Passes::pass_size(uint32_t n_tokens, uint32_t n_outputs, uint32_t n_cells) const {
    const llama_cparams & params = ctx_.cparams;
    for (uint32_t n_passes = 1;; ++n_passes) {
        const uint32_t size = divide_up(n_tokens, n_passes), n_ubatch = ubatch_size(size, n_outputs);
        const double mean_cells = n_cells - (double(size) - n_ubatch) / 2; // of the last pass, whose masks are the largest
        const double fullness = std::min(1.0, mean_cells / params.n_ctx_seq);
        const auto fits = [&](const Need & need) {
            const double scratch = need.scratch * (params.flash_attn ? 1 : fullness); // otherwise most of it is attention's scores
            return need.room.holds(scratch * n_ubatch, (need.carried - need.masks * (1 - fullness)) * size);
        };
        if (size <= n_ubatch || (size <= Pass::MOST_UBATCHES * n_ubatch && std::all_of(sizes_->needs.begin(), sizes_->needs.end(), fits))) {
            return size;
        }
    }
}

uint32_t Passes::ubatch_size(uint32_t n_tokens, uint32_t n_outputs) const {
    const double most = sizes_->most_tokens, for_logits = sizes_->tokens_per_logit;
    const auto fitting = uint32_t(std::max(most - for_logits * (std::max(n_outputs, 1u) - 1), most / (1 + for_logits))); // `most` has room for one
    const uint32_t usual = lends() ? std::max(LEAST_USUAL_UBATCH, divide_up(divide_up(n_tokens, USUAL_UBATCHES), TILE) * TILE) : n_tokens;
    const uint32_t size = std::min(usual, fitting > TILE ? fitting / TILE * TILE : fitting);
    return std::max({ size, ctx_.cparams.n_rs_seq + 2, ctx_.cparams.n_seq_max }); // llama.cpp's splitter needs so many
}

Passes::Splitting Passes::splitting_of(const llama_batch_allocr & batch) {
    const llama_cparams & params = ctx_.cparams;
    if (sizes_) {
        ctx_.inner_checkpoints->taken.clear();
    }
    if (!sizes_ || params.embeddings || !params.causal_attn || batch.get_n_tokens() < LH_OFFLOAD_BATCH) {
        return { false, params.n_ubatch, {}, UbatchCuts({}) };
    }
    const llama_batch & tokens = batch.get_batch();
    std::map<int, int> counts; // by sequence
    for (int i = 0; i < tokens.n_tokens; ++i) {
        ++counts[tokens.seq_id[i][0]];
    }
    std::map<int, std::set<int>> checkpoints;
    std::vector<bool> is_last(tokens.n_tokens);
    const auto & wanted = ctx_.inner_checkpoints->wanted;
    for (int i = 0; i < tokens.n_tokens; ++i) {
        const int sequence = tokens.seq_id[i][0], end = tokens.pos[i] + 1;
        // A few tokens may be a draft, which must stay in one ubatch.
        if (wanted.count(sequence) && wanted.at(sequence).count(end) && counts[sequence] >= LH_OFFLOAD_BATCH && end <= batch.seq_pos_max(sequence)) {
            checkpoints[sequence].insert(end);
            is_last[i] = true;
        }
    }
    const uint32_t n_tokens = batch.get_n_tokens(), n_outputs = batch.get_n_outputs();
    if (n_tokens <= params.n_ubatch && checkpoints.empty() && n_outputs <= outputs_to_reserve(n_tokens)) {
        return { false, params.n_ubatch, {}, UbatchCuts({}) };
    }
    const uint32_t n_cells = *std::max_element(tokens.pos, tokens.pos + n_tokens) + 1;
    const uint32_t n_in_pass = pass_size(n_tokens, n_outputs, n_cells), n_ubatch = ubatch_size(n_in_pass, n_outputs);
    if (counts.size() == 1) {
        even_out(is_last, n_ubatch);
    }
    return { true, n_ubatch, std::move(checkpoints), UbatchCuts(std::move(is_last)), n_in_pass };
}

llama_memory_context_ptr Passes::take_over(llama_memory_context_ptr memory, const llama_batch_allocr & batch, const Splitting & splitting) {
    for (int i = 0; sizes_ && i < batch.get_batch().n_tokens; ++i) {
        ctx_.inner_checkpoints->wanted.erase(batch.get_batch().seq_id[i][0]);
    }
    if (splitting.in_passes) {
        return std::make_unique<Batch>(*this, std::move(memory), batch, splitting);
    }
    return memory;
}

} // namespace lh
