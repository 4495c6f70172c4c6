// Flash attention on an F16 KV cache. A KV head is read once for its whole group of query heads, and masked cells are not read.
// A column of the mask stands for the cell of its number, unless the node lists the cells of each stream.
#include "cpu/ops/op.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/stage.hpp"
#include "ggml-impl.h"

#include <algorithm>
#include <cmath>

namespace lh {

namespace {

constexpr int SEGMENT = 256; // columns of the mask that are read at a time
constexpr int MIN_CHUNK = 128, MAX_CHUNKS = 32, MAX_PARTIAL_RESULTS = 256, TASKS_PER_THREAD = 4;
constexpr int MIN_TOKENS_FOR_TILES = 8, MIN_QUERIES_FOR_TILES = 32, MAX_TASK_QUERIES = 96;
constexpr int SPARSEST_TILE = 4; // a tile multiplies at most so many times the pairs that it needs

// Hands out arrays that start on cache lines. Without memory it only counts.
struct Arena {
    char * memory = nullptr;
    size_t used = 0;

    template <typename T> T * take(size_t count) {
        used += GGML_PAD(count * sizeof(T), sizeof(CacheLine));
        return memory ? reinterpret_cast<T *>(memory + used - GGML_PAD(count * sizeof(T), sizeof(CacheLine))) : nullptr;
    }
    RunningSoftmax take_softmax(size_t n_queries, size_t value_size) { return { take<float>(n_queries), take<float>(n_queries), take<float>(n_queries * value_size) }; }
};

struct Range {
    int first, end;
    int size() const { return end - first; }
};

Range part_of(int total, int part_size, int part) {
    return { std::min(total, part * part_size), std::min(total, (part + 1) * part_size) };
}

class Attention : public Op {
protected:
    Attention(const ggml_tensor * out, const FloatKernels & kernels)
        : out_(out), q_(out->src[0]), k_(out->src[1]), v_(out->src[2]), mask_(out->src[3]), sinks_(out->src[4]), listed_cells_(out->src[5]), kernels_(kernels),
          scale_(ggml_get_op_params_f32(out, 0)), key_size_(int(k_->ne[0])), value_size_(int(v_->ne[0])), n_columns_(int(listed_cells_ ? listed_cells_->ne[0] : k_->ne[1])),
          n_kv_heads_(int(k_->ne[2])), group_(int(q_->ne[2] / k_->ne[2])), n_tokens_(int(q_->ne[1])), n_streams_(int(q_->ne[3])) {}

    KvHead kv_head(int stream, int head) const {
        stream = listed_cells_ ? 0 : stream;
        return { element<char>(k_, 0, 0, head, stream), element<char>(v_, 0, 0, head, stream), k_->nb[1], v_->nb[1], key_size_, value_size_ };
    }

    // A list's padding is negative, and hidden by the mask.
    int cell_of(int stream, int column) const { return listed_cells_ ? std::max(0, *element<int32_t>(listed_cells_, column, stream)) : column; }

    const ggml_fp16_t * mask_of(int stream, int token, int column) const {
        static const ggml_fp16_t NOTHING_HIDDEN[SEGMENT] = {};
        return mask_ ? element<ggml_fp16_t>(mask_, column, token, 0, stream % mask_->ne[3]) : NOTHING_HIDDEN;
    }

    static float widened(ggml_fp16_t bits) { return bits == 0 ? 0 : bits == HIDDEN ? -INFINITY : ggml_fp16_to_fp32(bits); }

    void clear(const RunningSoftmax & softmax, int n_queries) const {
        std::fill_n(softmax.largest, n_queries, NO_SCORE);
        std::fill_n(softmax.totals, n_queries, 0.0f);
        std::fill_n(softmax.sums, size_t(n_queries) * value_size_, 0.0f);
    }

    RunningSoftmax from(const RunningSoftmax & softmax, size_t query) const {
        return { softmax.largest + query, softmax.totals + query, softmax.sums + query * value_size_ };
    }

    struct Block {
        int32_t cells[FEW_QUERIES_BLOCK];
        float mask[FEW_QUERIES_BLOCK];
        int count;
    };

    // The next cells that the token sees, from `column` on. The padding is multiplied too, so it repeats a cell that holds numbers.
    void read_block(int stream, int token, int & column, int end, Block & block) const {
        const ggml_fp16_t * bits = mask_ ? mask_of(stream, token, 0) : nullptr;
        int count = 0, at = column;
        for (; at < end && count < FEW_QUERIES_BLOCK; ++at) {
            if (!bits || bits[at] != HIDDEN) {
                block.mask[count] = bits ? widened(bits[at]) : 0;
                block.cells[count++] = cell_of(stream, at);
            }
        }
        std::fill(block.cells + count, std::end(block.cells), count > 0 ? block.cells[0] : 0);
        std::fill(block.mask + count, std::end(block.mask), -INFINITY);
        block.count = count;
        column = at;
    }

    void prefetch_cells(int stream, Range heads, const Block & block, Range which) const {
        const KvHead first = kv_head(stream, heads.first);
        for (int i = which.first; i < which.end; ++i) {
            prefetch_bytes(first.keys + block.cells[i] * first.key_stride, heads.size() * key_size_ * sizeof(ggml_fp16_t));
            prefetch_bytes(first.values + block.cells[i] * first.value_stride, heads.size() * value_size_ * sizeof(ggml_fp16_t));
        }
    }

    // One token's attention to some cells. All the heads take each block in turn, as they lie side by side in memory.
    void attend_token(int stream, int token, Range heads, Range columns, float * queries, const RunningSoftmax & softmax) const {
        for (int i = 0; i < heads.size() * group_; ++i) {
            const float * query = element<float>(q_, 0, token, heads.first * group_ + i, stream);
            std::transform(query, query + key_size_, queries + i * key_size_, [scale = scale_](float x) { return x * scale; });
        }
        clear(softmax, heads.size() * group_);
        Block block, next;
        int column = columns.first;
        read_block(stream, token, column, columns.end, next);
        prefetch_cells(stream, heads, next, { 0, next.count });
        while (next.count > 0) {
            block = next;
            read_block(stream, token, column, columns.end, next);
            const bool in_one_piece = heads.size() == n_kv_heads_ && next.cells[FEW_QUERIES_BLOCK - 1] - next.cells[0] == FEW_QUERIES_BLOCK - 1;
            const KvHead all = kv_head(stream, 0);
            for (int head = 0; head < heads.size(); ++head) {
                const Range share = { next.count * head / heads.size(), next.count * (head + 1) / heads.size() };
                if (!in_one_piece) {
                    prefetch_cells(stream, heads, next, share);
                }
                const size_t upcoming = in_one_piece ? next.cells[share.first] : block.cells[0];
                kernels_.attend_few(kv_head(stream, heads.first + head), block.cells, block.mask, block.count, queries + head * group_ * key_size_, group_,
                                    from(softmax, head * group_), { all.keys + upcoming * all.key_stride, all.values + upcoming * all.value_stride });
            }
        }
    }

    // The softmax's denominator, on the scale of a score of `largest`, has this term for an attention sink.
    float sink_term(int head, float largest) const { return sinks_ ? std::exp(*element<float>(sinks_, head) - largest) : 0; }

    // Writes a query's result from its softmaxes over parts of the cells, which lie `part_stride` queries apart.
    void finish(int stream, int token, int head, const RunningSoftmax & softmax, int n_parts = 1, size_t part_stride = 0) const {
        float largest = NO_SCORE, factors[MAX_CHUNKS];
        for (int part = 0; part < n_parts; ++part) {
            largest = std::max(largest, softmax.largest[part * part_stride]);
        }
        float total = sink_term(head, largest);
        for (int part = 0; part < n_parts; ++part) {
            factors[part] = std::exp(softmax.largest[part * part_stride] - largest);
            total += factors[part] * softmax.totals[part * part_stride];
        }
        float * out = element<float>(out_, 0, head, token, stream);
        std::fill_n(out, value_size_, 0.0f);
        for (int part = 0; part < n_parts && total != 0; ++part) {
            const float * sums = softmax.sums + part * part_stride * value_size_;
            std::transform(out, out + value_size_, sums, out, [factor = factors[part] / total](float so_far, float sum) { return so_far + factor * sum; });
        }
    }

    const ggml_tensor * out_, * q_, * k_, * v_, * mask_, * sinks_, * listed_cells_;
    const FloatKernels & kernels_;
    const float scale_;
    const int key_size_, value_size_, n_columns_, n_kv_heads_, group_, n_tokens_, n_streams_;
};

// Decoding, which runs at the RAM's pace. Threads take chunks of the cells, and the chunks' results are merged.
class FewTokens : public Attention {
public:
    FewTokens(const ggml_tensor * out, const FloatKernels & kernels, int n_threads) : Attention(out, kernels), n_heads_(n_kv_heads_ * group_) {
        const int n_all_tokens = n_streams_ * n_tokens_;
        const int n_wanted = std::clamp(MAX_PARTIAL_RESULTS / n_all_tokens, 1, MAX_CHUNKS); // not by the threads, which must not change the result
        chunk_size_ = MIN_CHUNK * int(divided_up(divided_up(n_columns_, MIN_CHUNK), n_wanted));
        n_chunks_ = int(divided_up(n_columns_, chunk_size_));
        Arena arena;
        take_results(arena);
        scratch_size = arena.used + n_threads * queries_size();
    }

    void run(int thread, char * scratch) override {
        Arena arena{ scratch };
        const RunningSoftmax results = take_results(arena); // by stream, token, chunk and head
        float * queries = reinterpret_cast<float *>(scratch + arena.used + thread * queries_size());
        const int n_all_tokens = n_streams_ * n_tokens_;
        attending_.run(n_chunks_ * n_all_tokens, [&](int task) {
            const int token = task % n_all_tokens, chunk = task / n_all_tokens;
            attend_token(token / n_tokens_, token % n_tokens_, { 0, n_kv_heads_ }, part_of(n_columns_, chunk_size_, chunk), queries, from(results, size_t(token * n_chunks_ + chunk) * n_heads_));
        });
        merging_.run(n_all_tokens * n_kv_heads_, [&](int task) {
            const int token = task / n_kv_heads_;
            for (int head = task % n_kv_heads_ * group_, end = head + group_; head < end; ++head) {
                finish(token / n_tokens_, token % n_tokens_, head, from(results, size_t(token) * n_chunks_ * n_heads_ + head), n_chunks_, n_heads_);
            }
        });
    }

private:
    RunningSoftmax take_results(Arena & arena) const { return arena.take_softmax(size_t(n_streams_) * n_tokens_ * n_chunks_ * n_heads_, value_size_); }
    size_t queries_size() const { return size_t(n_heads_) * key_size_ * sizeof(float); }

    const int n_heads_;
    int chunk_size_, n_chunks_;
    Stage attending_, merging_;
};

// A prompt, which runs at the pace of the arithmetic. A task is some tokens' queries for one KV head.
class ManyTokens : public Attention {
public:
    ManyTokens(const ggml_tensor * out, const FloatKernels & kernels, int n_threads) : Attention(out, kernels) {
        const int even = n_streams_ * n_kv_heads_ * n_tokens_ * group_ / (n_threads * TASKS_PER_THREAD);
        task_tokens_ = std::max(1, std::clamp(even / QUERY_TILE * QUERY_TILE, QUERY_TILE, MAX_TASK_QUERIES) / group_);
        Arena arena;
        take_workspace(arena);
        thread_size_ = arena.used;
        scratch_size = n_threads * thread_size_;
    }

    void run(int thread, char * scratch) override {
        Arena arena{ scratch + thread * thread_size_ };
        const Workspace work = take_workspace(arena);
        const int n_parts = int(divided_up(n_tokens_, task_tokens_));
        stage_.run(n_streams_ * n_kv_heads_ * n_parts, [&](int task) {
            const int stream = task / n_parts / n_kv_heads_, head = task / n_parts % n_kv_heads_;
            const Range tokens = part_of(n_tokens_, task_tokens_, n_parts - 1 - task % n_parts); // the last see most, so they go first
            const auto [n_seen, n_pairs] = list_cells(stream, tokens, work);
            if (int64_t(n_seen) * tokens.size() <= n_pairs * SPARSEST_TILE) {
                return attend_tiles(stream, head, tokens, n_seen, work);
            }
            for (int token = tokens.first; token < tokens.end; ++token) { // of several sequences, each with its own cells
                attend_token(stream, token, { head, head + 1 }, { 0, n_columns_ }, work.queries, work.softmax);
                for (int i = 0; i < group_; ++i) {
                    finish(stream, token, head * group_ + i, from(work.softmax, i));
                }
            }
        });
    }

private:
    struct Workspace {
        float * queries, * mask, * widened_block;
        RunningSoftmax softmax;
        int32_t * columns, * cells; // that any of the task's tokens sees
        bool * is_masked;           // for each of those, whether any of the tokens has other than 0 in its mask
    };

    Workspace take_workspace(Arena & arena) const {
        const size_t n_queries = GGML_PAD(task_tokens_ * group_, QUERY_TILE);
        return { arena.take<float>(n_queries * key_size_), arena.take<float>(n_queries * MANY_QUERIES_BLOCK), arena.take<float>(widened_block_size(key_size_, value_size_)),
                 arena.take_softmax(n_queries, value_size_), arena.take<int32_t>(n_columns_), arena.take<int32_t>(n_columns_), arena.take<bool>(n_columns_) };
    }

    // Returns the number of cells, and of the pairs of a token and a cell that it sees.
    std::pair<int, int64_t> list_cells(int stream, Range tokens, const Workspace & work) const {
        int n_seen = 0;
        int64_t n_pairs = 0;
        for (int first = 0; first < n_columns_; first += SEGMENT) {
            const int count = std::min(SEGMENT, n_columns_ - first);
            uint16_t n_seeing[SEGMENT] = {}, any_bits[SEGMENT] = {};
            for (int token = tokens.first; token < tokens.end; ++token) {
                kernels_.add_mask(mask_of(stream, token, first), count, n_seeing, any_bits);
            }
            for (int i = 0; i < count; ++i) {
                if (n_seeing[i] > 0) {
                    n_pairs += n_seeing[i];
                    work.is_masked[n_seen] = any_bits[i] != 0;
                    work.columns[n_seen] = first + i;
                    work.cells[n_seen++] = cell_of(stream, first + i);
                }
            }
        }
        return { n_seen, n_pairs };
    }

    void attend_tiles(int stream, int kv, Range tokens, int n_seen, const Workspace & work) const {
        const int n_queries = tokens.size() * group_, n_padded = GGML_PAD(n_queries, QUERY_TILE);
        // The last query is repeated to fill its tile.
        const auto token_of = [&](int query) { return tokens.first + std::min(query, n_queries - 1) / group_; };
        const auto head_of = [&](int query) { return kv * group_ + std::min(query, n_queries - 1) % group_; };
        float * rows[QUERY_TILE];
        for (int first = 0; first < n_padded; first += QUERY_TILE) {
            for (int i = 0; i < QUERY_TILE; ++i) {
                rows[i] = element<float>(q_, 0, token_of(first + i), head_of(first + i), stream);
            }
            kernels_.to_tile(rows, key_size_, scale_, work.queries + first * key_size_);
        }
        clear(work.softmax, n_padded);
        for (int at = 0; at < n_seen; at += MANY_QUERIES_BLOCK) {
            const int count = std::min(MANY_QUERIES_BLOCK, n_seen - at);
            const bool is_masked = std::count(work.is_masked + at, work.is_masked + at + count, true) > 0;
            for (int query = 0; is_masked && query < n_padded; ++query) {
                const ggml_fp16_t * bits = mask_of(stream, token_of(query), 0);
                float * column = work.mask + query / QUERY_TILE * QUERY_TILE * MANY_QUERIES_BLOCK + query % QUERY_TILE;
                for (int i = 0; i < count; ++i) {
                    column[i * QUERY_TILE] = widened(bits[work.columns[at + i]]);
                }
            }
            kernels_.attend_many(kv_head(stream, kv), work.cells + at, is_masked ? work.mask : nullptr, count, work.queries, n_padded / QUERY_TILE, work.softmax, work.widened_block);
        }
        for (int first = 0; first < n_padded; first += QUERY_TILE) {
            float factors[QUERY_TILE];
            for (int i = 0, query = first; i < QUERY_TILE; ++i, ++query) {
                const float total = work.softmax.totals[query] + sink_term(head_of(query), work.softmax.largest[query]);
                factors[i] = total == 0 ? 0 : 1 / total;
                rows[i] = element<float>(out_, 0, head_of(query), token_of(query), stream);
            }
            kernels_.from_tile(work.softmax.sums + first * value_size_, value_size_, factors, rows);
        }
    }

    int task_tokens_;
    size_t thread_size_;
    Stage stage_;
};

} // namespace

void rewrite_flash_attention(Rewrite & rewrite, int index) {
    const ggml_tensor * out = rewrite.node(index), * q = out->src[0], * k = out->src[1], * v = out->src[2], * mask = out->src[3], * listed_cells = out->src[5];
    const auto is_cache = [&](const ggml_tensor * t) {
        return t->type == GGML_TYPE_F16 && t->nb[0] == sizeof(ggml_fp16_t) && t->ne[0] % FLOAT_KERNEL_STEP == 0 && t->ne[1] > 0 && t->ne[2] == k->ne[2] && t->ne[3] == (listed_cells ? 1 : q->ne[3]);
    };
    const bool has_alibi = ggml_get_op_params_f32(out, 1) != 0, has_soft_cap = ggml_get_op_params_f32(out, 2) != 0;
    const bool has_plain_mask = mask ? mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 : !listed_cells;
    if (has_alibi || has_soft_cap || !has_plain_mask || !is_cache(k) || !is_cache(v) || q->type != GGML_TYPE_F32 || q->nb[0] != sizeof(float)) {
        return;
    }
    if (q->ne[1] >= MIN_TOKENS_FOR_TILES && q->ne[1] * (q->ne[2] / k->ne[2]) >= MIN_QUERIES_FOR_TILES) {
        rewrite.replace(index, std::make_unique<ManyTokens>(out, *rewrite.set.floats, rewrite.n_threads));
    } else {
        rewrite.replace(index, std::make_unique<FewTokens>(out, *rewrite.set.floats, rewrite.n_threads));
    }
}

} // namespace lh
