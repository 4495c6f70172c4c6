// The CPU's part of a MoE layer as one op: gate, up, activation, down and the weighted sum,
// for the selected experts that have no slot. Each expert is read once for all its tokens.
#pragma once

#include "cpu/activation.hpp"
#include "cpu/kernel_choice.hpp"
#include "cpu/stage.hpp"

#include <array>
#include <deque>
#include <vector>

namespace lh {

class RamCache;
struct HostModel;

struct ExpertMatrix {
    const ggml_tensor * tensor = nullptr; // [width, rows, n_expert]
    RowKernel kernel = {};
    int64_t first_row = 0;                // of up, where gate and up are one tensor
    const float * bias = nullptr;         // [n_expert][rows]
    const float * scale = nullptr;        // [n_expert]
};

struct ExpertWeights {
    ExpertMatrix gate; // may be absent
    ExpertMatrix up;
    ExpertMatrix down;
    Activation activation;
    bool weighs_input = false; // the router's weight scales the input, not the output
    RamCache * ram = nullptr;  // where the experts are, unless their tensors have them
    int ram_layer = -1;
};

class MissOp {
public:
    enum Role { INPUT, IDS, WEIGHTS, N_OPERANDS };
    using Operands = std::array<ggml_tensor *, N_OPERANDS>;

    // An operand as the op finds it in host memory.
    struct Operand {
        const int64_t * ne;
        const size_t * nb;
        const char * data;

        template <typename T> const T * at(size_t offset) const { return reinterpret_cast<const T *>(data + offset); }
        void append_ids(std::vector<int32_t> & to) const;
    };

    // The graph node, [n_embd, n_tokens]. `callback` must call run(). Operands that are views of one
    // leaf are read through it, so that the scheduler makes one copy.
    ggml_tensor * build(ggml_context * ctx, const ExpertWeights & weights, Operands operands, ggml_custom_op_t callback, void * user_data);
    static Operand operand(const ggml_tensor * out, Role role);

    // Called once by each thread. The result does not depend on which thread did what.
    void run(const ExpertWeights & weights, const int32_t * slot_of_expert, ggml_tensor * out, int n_threads);

private:
    struct Use {
        int expert;
        int token;
        float weight;
    };
    struct Missed { // an expert, as a range of uses_
        int expert;
        int first_use;
        int n_uses;
        const char * gate = nullptr, * up = nullptr, * down = nullptr;
    };
    // Experts that are computed together, as a range of missed_. Later waves are on their way from disk meanwhile.
    struct Wave {
        int first = 0, end = 0;
        Stage reading, gate_up, packing, down;
    };

    void find_misses(const ExpertWeights & weights, const int32_t * slot_of_expert, ggml_tensor * out);
    void report_work(const ExpertWeights & weights, HostModel & host) const;
    void plan_waves(const ExpertWeights & weights);
    void add_wave(int end);
    void await(const ExpertWeights & weights, const Wave & wave);
    void release_before(const ExpertWeights & weights, int end);
    void compute(const ExpertWeights & weights, Wave & wave, ggml_tensor * out, int n_threads);
    void pack_input(const ExpertWeights & weights, const Operand & input, int token);
    void gate_and_up(const ExpertWeights & weights, const Missed & missed, int64_t row, int64_t n_rows);
    void down(const ExpertWeights & weights, const Wave & wave, ggml_tensor * out, int64_t row, int64_t n_rows);
    char * packed_input(const ExpertWeights & weights, const ExpertMatrix & matrix, int token);
    char * packed_hidden(const ExpertWeights & weights, int use);

    std::vector<Use> uses_; // by expert, then token
    std::vector<Missed> missed_;
    std::vector<int> next_use_; // by expert
    std::vector<CacheLine> packed_inputs_;
    std::vector<float> hidden_;
    std::vector<CacheLine> packed_hidden_;
    std::vector<float> products_; // by use, while the waves are out of order
    bool out_of_order_ = false;
    std::deque<Wave> waves_;
    int n_waves_ = 0;
    int n_held_ = 0, n_released_ = 0; // of missed_, in the RAM cache
    Stage preparing_;
    std::atomic<int> n_finished_{ 0 };
};

} // namespace lh
