#include "cpu/miss_op.hpp"

#include "base/host_model.hpp"
#include "disk/ram_cache.hpp"
#include "ggml-impl.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace lh {

namespace {

// A task's rows stay in the L2 cache while every token of the batch uses them.
constexpr int64_t MIN_TASK_ROWS = 16, MAX_TASK_ROWS = 128;
constexpr int TASKS_PER_THREAD = 6;
constexpr int WAVE_EXPERTS = 8;
constexpr size_t MAX_USES_OUT_OF_ORDER = 256;

// Where the op's parameters hold operands that are not its sources.
constexpr size_t VIEWS_INDEX = sizeof(ggml_custom_op_params) / sizeof(int32_t);
static_assert(VIEWS_INDEX + sizeof(MissOp::Operands) / sizeof(int32_t) <= GGML_MAX_OP_PARAMS / sizeof(int32_t));

int64_t rows_per_task(int64_t total_rows, int n_threads) {
    const int64_t even = total_rows / (int64_t(n_threads) * TASKS_PER_THREAD);
    return std::clamp(even / MIN_TASK_ROWS * MIN_TASK_ROWS, MIN_TASK_ROWS, MAX_TASK_ROWS);
}

int count_tasks(int64_t n_rows, int64_t per_task) {
    return int((n_rows + per_task - 1) / per_task);
}

template <typename T> void grow(std::vector<T> & buffer, size_t bytes) {
    buffer.resize(std::max(buffer.size(), bytes / sizeof(T)));
}

const char * rows_at(const ExpertMatrix & matrix, const char * data, int64_t row) {
    return data + (matrix.first_row + row) * matrix.tensor->nb[1];
}

// out[i][row] = factors[i] * scale * (weights[row] . inputs[i]) + bias[row]. Without factors, they are 1.
void multiply(const ExpertMatrix & matrix, int expert, const char * data, int64_t row, int64_t n_rows, const char * next,
              const void * const * inputs, const float * factors, int n_inputs, float * out) {
    const ggml_tensor * w = matrix.tensor;
    matrix.kernel.dot({ w->type, rows_at(matrix, data, row), w->nb[1], n_rows, w->ne[0], next }, inputs, n_inputs, out);

    const float * bias = matrix.bias ? matrix.bias + expert * w->ne[1] + matrix.first_row + row : nullptr;
    for (int i = 0; i < n_inputs && (bias || factors || matrix.scale); ++i, out += n_rows) {
        const float factor = (factors ? factors[i] : 1.0f) * (matrix.scale ? matrix.scale[expert] : 1.0f);
        for (int64_t r = 0; r < n_rows; ++r) {
            out[r] = out[r] * factor + (bias ? bias[r] : 0.0f);
        }
    }
}

} // namespace

ggml_tensor * MissOp::build(ggml_context * ctx, const ExpertWeights & weights, Operands operands, ggml_custom_op_t callback, void * user_data) {
    const ggml_tensor * input = operands[INPUT], * ids = operands[IDS];
    const size_t n_tokens = ids->ne[1], n_uses = ggml_nelements(ids);
    const int64_t n_ff = weights.down.tensor->ne[0];
    uses_.reserve(n_uses);
    missed_.reserve(n_uses);
    next_use_.reserve(weights.down.tensor->ne[2]);
    grow(packed_inputs_, 2 * n_tokens * packed_size(input->ne[0]));
    grow(hidden_, n_uses * n_ff * sizeof(float));
    grow(packed_hidden_, n_uses * packed_size(n_ff));
    if (weights.ram) {
        grow(products_, std::min(n_uses, MAX_USES_OUT_OF_ORDER) * weights.down.tensor->ne[1] * sizeof(float));
    }

    ggml_tensor * leaf = input->view_src;
    const bool bundled = leaf && leaf->op == GGML_OP_NONE && ids->view_src == leaf && operands[WEIGHTS]->view_src == leaf;
    ggml_tensor * out = ggml_custom_4d(ctx, GGML_TYPE_F32, weights.down.tensor->ne[1], ids->ne[1], 1, 1, bundled ? &leaf : operands.data(),
                                       bundled ? 1 : N_OPERANDS, callback, GGML_N_TASKS_MAX, user_data);
    std::memcpy(&out->op_params[VIEWS_INDEX], operands.data(), sizeof(operands));
    return out;
}

MissOp::Operand MissOp::operand(const ggml_tensor * out, Role role) {
    if (out->src[IDS]) {
        return { out->src[role]->ne, out->src[role]->nb, static_cast<const char *>(out->src[role]->data) };
    }
    Operands views;
    std::memcpy(views.data(), &out->op_params[VIEWS_INDEX], sizeof(views));
    return { views[role]->ne, views[role]->nb, static_cast<const char *>(out->src[0]->data) + views[role]->view_offs };
}

void MissOp::Operand::append_ids(std::vector<int32_t> & to) const {
    for (int64_t token = 0; token < ne[1]; ++token) {
        const int32_t * row = at<int32_t>(token * nb[1]);
        to.insert(to.end(), row, row + ne[0]);
    }
}

void MissOp::run(const ExpertWeights & weights, const int32_t * slot_of_expert, ggml_tensor * out, int n_threads) {
    preparing_.run(int(out->ne[1]) + 1, [&](int task) {
        if (task == 0) {
            find_misses(weights, slot_of_expert, out);
            if (HostModel * host = host_model()) {
                report_work(weights, *host);
            }
            plan_waves(weights);
            await(weights, waves_[0]);
        } else {
            pack_input(weights, operand(out, INPUT), task - 1);
        }
    });
    for (int wave = 0; wave < n_waves_; ++wave) {
        if (wave > 0) {
            waves_[wave].reading.run(1, [&](int) { await(weights, waves_[wave]); });
        }
        compute(weights, waves_[wave], out, n_threads);
    }
    if (n_finished_.fetch_add(1, std::memory_order_acq_rel) == n_threads - 1) {
        release_before(weights, n_held_);
        preparing_.reset();
        for (int wave = 0; wave < n_waves_; ++wave) {
            for (Stage Wave::*stage : { &Wave::reading, &Wave::gate_up, &Wave::packing, &Wave::down }) {
                (waves_[wave].*stage).reset();
            }
        }
        n_finished_.store(0, std::memory_order_relaxed);
    }
}

void MissOp::compute(const ExpertWeights & weights, Wave & wave, ggml_tensor * out, int n_threads) {
    const int64_t n_ff = weights.down.tensor->ne[0], n_embd = out->ne[0];
    const int n_experts = wave.end - wave.first;

    const int64_t up_rows = rows_per_task(n_ff * n_experts, n_threads);
    const int tasks_per_expert = count_tasks(n_ff, up_rows);
    wave.gate_up.run(tasks_per_expert * n_experts, [&](int task) {
        const int64_t row = task % tasks_per_expert * up_rows;
        gate_and_up(weights, missed_[wave.first + task / tasks_per_expert], row, std::min(up_rows, n_ff - row));
    });

    wave.packing.run(n_experts, [&](int task) {
        const Missed & missed = missed_[wave.first + task];
        for (int use = missed.first_use; use < missed.first_use + missed.n_uses; ++use) {
            weights.down.kernel.pack(&hidden_[use * n_ff], packed_hidden(weights, use), n_ff);
        }
    });

    const int64_t down_rows = rows_per_task(n_embd, n_threads);
    wave.down.run(count_tasks(n_embd, down_rows), [&](int task) {
        down(weights, wave, out, task * down_rows, std::min(down_rows, n_embd - task * down_rows));
    });
}

// A small batch computes the experts at hand while all the others are read. A large one goes through
// its experts in the file's order, with the disk a few waves ahead.
void MissOp::plan_waves(const ExpertWeights & weights) {
    const int n_missed = int(missed_.size());
    n_waves_ = n_held_ = n_released_ = 0;
    out_of_order_ = false;
    if (weights.ram) {
        const int window = weights.ram->op_window(weights.ram_layer);
        if (n_missed <= window && uses_.size() <= MAX_USES_OUT_OF_ORDER) {
            const auto at_hand = [&](const Missed & missed) { return weights.ram->has({ weights.ram_layer, missed.expert }); };
            const int n_at_hand = int(std::stable_partition(missed_.begin(), missed_.end(), at_hand) - missed_.begin());
            out_of_order_ = n_at_hand > 0 && n_at_hand < n_missed;
            if (out_of_order_) {
                add_wave(n_at_hand);
            }
        } else {
            for (int size = std::clamp(window / 2, 1, WAVE_EXPERTS), end = size; end < n_missed; end += size) {
                add_wave(end);
            }
        }
    }
    add_wave(n_missed);
}

void MissOp::add_wave(int end) {
    if (n_waves_ == int(waves_.size())) {
        waves_.emplace_back();
    }
    waves_[n_waves_].first = n_waves_ ? waves_[n_waves_ - 1].end : 0;
    waves_[n_waves_++].end = end;
}

void MissOp::await(const ExpertWeights & weights, const Wave & wave) {
    if (weights.ram) {
        release_before(weights, wave.first);
        for (const int end = std::min(int(missed_.size()), wave.first + weights.ram->op_window(weights.ram_layer)); n_held_ < end; ++n_held_) {
            weights.ram->hold({ weights.ram_layer, missed_[n_held_].expert }, missed_[n_held_].n_uses);
        }
    }
    for (int i = wave.first; i < wave.end; ++i) {
        Missed & missed = missed_[i];
        const auto data = [&](const ggml_tensor * w) {
            return weights.ram ? weights.ram->data({ weights.ram_layer, missed.expert }, w) : static_cast<const char *>(w->data) + missed.expert * w->nb[2];
        };
        missed.gate = weights.gate.tensor ? data(weights.gate.tensor) : nullptr;
        missed.up = data(weights.up.tensor);
        missed.down = data(weights.down.tensor);
    }
}

void MissOp::release_before(const ExpertWeights & weights, int end) {
    for (; n_released_ < end; ++n_released_) {
        weights.ram->release({ weights.ram_layer, missed_[n_released_].expert });
    }
}

void MissOp::find_misses(const ExpertWeights & weights, const int32_t * slot_of_expert, ggml_tensor * out) {
    const Operand ids = operand(out, IDS), router = operand(out, WEIGHTS);
    const auto each_miss = [&](auto visit) {
        for (int token = 0; token < ids.ne[1]; ++token) {
            for (int k = 0; k < ids.ne[0]; ++k) {
                const int expert = *ids.at<int32_t>(token * ids.nb[1] + k * ids.nb[0]);
                if (slot_of_expert[expert] < 0) {
                    visit(Use{ expert, token, *router.at<float>(token * router.nb[2] + k * router.nb[1]) });
                }
            }
        }
    };
    // A counting sort, as the other threads wait for it.
    next_use_.assign(weights.down.tensor->ne[2], 0);
    each_miss([&](const Use & use) { ++next_use_[use.expert]; });
    missed_.clear();
    int n_uses = 0;
    for (int & next : next_use_) {
        if (next > 0) {
            missed_.push_back({ int(&next - next_use_.data()), n_uses, next });
        }
        n_uses += std::exchange(next, n_uses);
    }
    uses_.resize(n_uses);
    each_miss([&](const Use & use) { uses_[next_use_[use.expert]++] = use; });
}

void MissOp::report_work(const ExpertWeights & weights, HostModel & host) const {
    const ggml_tensor * gate = weights.gate.tensor, * up = weights.up.tensor;
    for (const ggml_tensor * w : { gate != up ? gate : nullptr, up, weights.down.tensor }) {
        for (size_t i = 0; w && i < missed_.size(); ++i) {
            host.multiplied(w->type, w->nb[2], missed_[i].n_uses);
        }
    }
}

char * MissOp::packed_input(const ExpertWeights & weights, const ExpertMatrix & matrix, int token) {
    const bool own_packing = matrix.kernel.pack != weights.up.kernel.pack;
    return packed_inputs_.data()->bytes + (2 * token + own_packing) * packed_size(matrix.tensor->ne[0]);
}

char * MissOp::packed_hidden(const ExpertWeights & weights, int use) {
    return packed_hidden_.data()->bytes + use * packed_size(weights.down.tensor->ne[0]);
}

void MissOp::pack_input(const ExpertWeights & weights, const Operand & input, int token) {
    const float * values = input.at<float>(token * input.nb[1]);
    char * for_up = packed_input(weights, weights.up, token);
    weights.up.kernel.pack(values, for_up, input.ne[0]);
    if (weights.gate.tensor && packed_input(weights, weights.gate, token) != for_up) {
        weights.gate.kernel.pack(values, packed_input(weights, weights.gate, token), input.ne[0]);
    }
}

void MissOp::gate_and_up(const ExpertWeights & weights, const Missed & missed, int64_t row, int64_t n_rows) {
    const int64_t n_ff = weights.down.tensor->ne[0];
    float gate[MAX_KERNEL_INPUTS * MAX_TASK_ROWS], up[MAX_KERNEL_INPUTS * MAX_TASK_ROWS];
    for (int first = missed.first_use, end = first + missed.n_uses; first < end; first += MAX_KERNEL_INPUTS) {
        const int n = std::min(MAX_KERNEL_INPUTS, end - first);
        const auto project = [&](const ExpertMatrix & matrix, const char * data, const char * next, float * out) {
            const void * inputs[MAX_KERNEL_INPUTS];
            float factors[MAX_KERNEL_INPUTS];
            for (int i = 0; i < n; ++i) {
                inputs[i] = packed_input(weights, matrix, uses_[first + i].token);
                factors[i] = uses_[first + i].weight;
            }
            multiply(matrix, missed.expert, data, row, n_rows, next, inputs, weights.weighs_input ? factors : nullptr, n, out);
        };
        if (weights.gate.tensor) {
            project(weights.gate, missed.gate, rows_at(weights.up, missed.up, row), gate);
        }
        project(weights.up, missed.up, nullptr, up);
        for (int i = 0; i < n; ++i) {
            weights.activation.apply(weights.gate.tensor ? gate + i * n_rows : nullptr, up + i * n_rows, &hidden_[(first + i) * n_ff + row], n_rows);
        }
    }
}

// One thread sums all the experts for its rows, in their own order, whichever came first from disk.
void MissOp::down(const ExpertWeights & weights, const Wave & wave, ggml_tensor * out, int64_t row, int64_t n_rows) {
    const auto rows_of = [&](int token) { return static_cast<float *>(out->data) + token * out->ne[0] + row; };
    const auto kept_rows_of = [&](int use) { return &products_[use * out->ne[0] + row]; };
    const auto add = [&](int use, const float * values) {
        float * sums = rows_of(uses_[use].token);
        const float factor = weights.weighs_input ? 1.0f : uses_[use].weight;
        for (int64_t r = 0; r < n_rows; ++r) {
            sums[r] += factor * values[r];
        }
    };
    for (int token = 0; token < out->ne[1] && wave.first == 0; ++token) {
        std::fill_n(rows_of(token), n_rows, 0.0f);
    }
    float products[MAX_KERNEL_INPUTS * MAX_TASK_ROWS];
    for (int index = wave.first; index < wave.end; ++index) {
        const Missed & missed = missed_[index];
        const char * next = index + 1 < wave.end ? rows_at(weights.down, missed_[index + 1].down, row) : nullptr;
        for (int first = missed.first_use, end = first + missed.n_uses; first < end; first += MAX_KERNEL_INPUTS) {
            const int n = std::min(MAX_KERNEL_INPUTS, end - first);
            const void * inputs[MAX_KERNEL_INPUTS];
            for (int i = 0; i < n; ++i) {
                inputs[i] = packed_hidden(weights, first + i);
            }
            multiply(weights.down, missed.expert, missed.down, row, n_rows, next, inputs, nullptr, n, products);
            for (int i = 0; i < n; ++i) {
                if (out_of_order_) {
                    std::copy_n(products + i * n_rows, n_rows, kept_rows_of(first + i));
                } else {
                    add(first + i, products + i * n_rows);
                }
            }
        }
    }
    for (int use = 0; out_of_order_ && wave.first > 0 && use < int(uses_.size()); ++use) {
        add(use, kept_rows_of(use));
    }
}

} // namespace lh
