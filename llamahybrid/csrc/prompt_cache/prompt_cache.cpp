#include "prompt_cache/prompt_cache.hpp"

#include "base/inner_checkpoints.hpp"
#include "llama-context.h"
#include "options/options.hpp"
#include "prompt_cache/origin.hpp"
#include "prompt_cache/respelling.hpp"

#include <utility>

namespace lh {

namespace {

constexpr int DAMAGED = -1;

int n_shared(const lh_sequence & a, const lh_sequence & b) {
    return a.adapters != b.adapters ? 0 : int(std::mismatch(a.tokens, a.tokens + a.n_tokens, b.tokens, b.tokens + b.n_tokens).first - a.tokens);
}

lh_sequence first_tokens(lh_sequence text, int count) {
    text.n_tokens = count;
    return text;
}

} // namespace

PromptCache::PromptCache(llama_context * ctx, llama_context * drafter, const lh_options & options, const std::string & folder, const std::string & weights) :
    ctx_(ctx),
    vocab_(llama_model_get_vocab(llama_get_model(ctx))),
    memory_(ctx),
    keeps_drafter_(drafter && memory_.add_drafter(drafter)),
    origin_(origin_of(ctx, memory_, weights)),
    ram_(bytes_of_mib(options.prompt_cache_mib)) {
    if (options.prompt_cache_disk_mib > 0 && !folder.empty()) {
        folder_.emplace(std::filesystem::u8path(folder), bytes_of_mib(options.prompt_cache_disk_mib));
    }
}

std::vector<Tier *> PromptCache::tiers() {
    return folder_ ? std::vector{ &ram_, &folder_->pieces() } : std::vector{ &ram_ };
}

Tokens PromptCache::respelled(const lh_sequence & prompt, const lh_reply_parser * parser) {
    if (folder_) {
        folder_->refresh();
    }
    Tokens tokens(prompt.tokens, prompt.tokens + prompt.n_tokens);
    Key parent = root_of(prompt);
    for (int start = 0; start < int(tokens.size()); start += BLOCK) {
        std::vector<const Piece *> replies, blocks;
        for (Tier * tier : tiers()) {
            if (const Siblings * siblings = tier->after(parent, start)) {
                for (const Piece & piece : *siblings) {
                    (piece.kind == Piece::REPLY ? replies : blocks).push_back(&piece);
                }
            }
        }
        respell(vocab_, tokens, start, replies, parser);
        const auto is_next = [&](const Piece * block) { return block->n_shared(tokens.data() + start, tokens.size() - start) == BLOCK; };
        const auto next = std::find_if(blocks.begin(), blocks.end(), is_next);
        if (next == blocks.end()) {
            break;
        }
        parent = (*next)->key;
    }
    return tokens;
}

// What it finds counts as used.
PromptCache::Known PromptCache::find(const lh_sequence & text) {
    Known known;
    std::vector<Piece *> used_files;
    std::optional<Key> next = root_of(text);
    for (int start = 0; next && start < text.n_tokens; start += BLOCK) {
        const Key parent = *std::exchange(next, std::nullopt);
        const Piece * best = nullptr;
        int best_end = 0;
        for (Tier * tier : tiers()) {
            Siblings * siblings = tier->after(parent, start);
            for (size_t index = 0; siblings && index < siblings->size(); ++index) {
                Piece & piece = (*siblings)[index];
                const int end = start + piece.n_shared(text.tokens + start, text.n_tokens - start);
                known.n_seen = std::max(known.n_seen, end);
                if (piece.kind == Piece::KV && piece.has_payload && end > std::max(start, best_end)) {
                    best = &piece;
                    best_end = end;
                }
                if (end < piece.end()) {
                    continue;
                }
                if (tier == &ram_) {
                    piece.last_used = now_;
                } else {
                    used_files.push_back(&piece);
                }
                if (piece.kind == Piece::CHECKPOINT) {
                    known.checkpoints.push_back({ piece, end });
                } else if (piece.kind == Piece::KV && end == start + BLOCK) {
                    next = piece.key;
                }
            }
        }
        known.blocks.push_back(best ? Found{ *best, best_end } : Found());
    }
    if (folder_) {
        folder_->touch(used_files);
    }
    const auto order = [](const Found & found) { return std::pair(found.end, found.piece.payload != nullptr); }; // RAM's last
    std::sort(known.checkpoints.begin(), known.checkpoints.end(), [&](const Found & a, const Found & b) { return order(a) < order(b); });
    return known;
}

int PromptCache::begin(const lh_sequence & held, const lh_sequence & prompt, int most, const std::vector<lh_sequence> & others) {
    ++now_;
    if (folder_) {
        folder_->refresh();
    }
    Live live = { n_shared(held, prompt) };
    const lh_sequence * donor = nullptr;
    for (const lh_sequence & other : others) {
        if (const int count = n_shared(other, prompt); count > std::max(live.n_kept, live.n_donated)) {
            donor = &other;
            live = { live.n_kept, count, other.id };
        }
    }
    const int n_live = std::max(live.n_kept, live.n_donated);
    if (donor && n_live == donor->n_tokens) { // the prompt goes on from its end
        take_final_checkpoint(*donor);
    }
    if (donor && !memory_.can_share() && std::exchange(live.n_donated, 0) >= live.n_kept + LEAST_GAIN) {
        store(first_tokens(*donor, n_live));
    }
    Known known = find(prompt);
    if (held.n_tokens - live.n_kept >= LEAST_GAIN) {
        store(held, live.n_kept);
    }
    const int n_reused = restore(prompt, most, live, known);

    plans_[prompt.id] = {};
    if (memory_.needs_checkpoints() && ram_.budget() > 0) {
        int newest = 0;
        for (const Found & checkpoint : known.checkpoints) {
            newest = checkpoint.end <= n_reused ? checkpoint.end : newest;
        }
        const int fork = std::max(known.n_seen, n_live);
        known = {};
        const uint32_t n_batch = ctx_->inner_checkpoints ? llama_n_ubatch(ctx_) : llama_n_batch(ctx_);
        plans_[prompt.id] = CheckpointPlan(vocab_, prompt.tokens, prompt.n_tokens, n_reused, newest, fork, int(n_batch));
        if (plans_[prompt.id].expected_uses(n_reused) >= 0) {
            prefilled(first_tokens(prompt, n_reused));
        }
    }
    return n_reused;
}

// The checkpoints of one batch wait outside the budget until it ends, so they may take no more than the budget again.
int PromptCache::next_checkpoint(int sequence, int position) {
    const CheckpointPlan & plan = plans_[sequence];
    const int first = plan.next(position), end = position + int(llama_n_batch(ctx_));
    if (!ctx_->inner_checkpoints || first >= end) {
        return first;
    }
    std::set<int> inner;
    int next = first;
    for (; next < end && (inner.size() + 1) * memory_.checkpoint_size() <= ram_.budget(); next = plan.next(next)) {
        inner.insert(next);
    }
    const bool is_long = !inner.empty() && *inner.rbegin() - position > int(llama_n_ubatch(ctx_));
    ctx_->inner_checkpoints->wanted[sequence] = is_long ? inner : std::set<int>();
    return is_long ? next : first;
}

void PromptCache::forget_inner_checkpoints(int sequence) {
    if (ctx_->inner_checkpoints) {
        ctx_->inner_checkpoints->wanted.erase(sequence);
        ctx_->inner_checkpoints->taken.erase(sequence);
    }
}

void PromptCache::expect_fork(int sequence, int position) {
    if (memory_.needs_checkpoints()) {
        plans_[sequence].add_fork(position);
    }
}

int PromptCache::rewind(const lh_sequence & text) {
    Known known = find(text);
    return restore(text, text.n_tokens, { std::min(text.n_tokens, memory_.length(text.id)) }, known);
}

int PromptCache::restore(const lh_sequence & text, int most, Live live, Known & known) {
    forget_inner_checkpoints(text.id);
    int n_reused;
    while ((n_reused = try_to_restore(text, most, live, known)) == DAMAGED) {
        known = find(text);
    }
    if (n_reused == 0) {
        memory_.clear(text.id);
    }
    return n_reused;
}

// The keys and values come from the sequence itself, then from a donor, then from blocks. A checkpoint must lie within them.
int PromptCache::try_to_restore(const lh_sequence & text, int most, Live & live, const Known & known) {
    int n_kept = text_boundary(text.tokens, std::min(live.n_kept, most));
    int reach = memory_.has_kv() ? std::max(n_kept, live.n_donated) : most;
    for (size_t block = reach / BLOCK; memory_.has_blocks() && block < known.blocks.size() && known.blocks[block].end > reach; ++block) {
        if ((reach = known.blocks[block].end) % BLOCK) {
            break;
        }
    }
    reach = text_boundary(text.tokens, std::min(reach, most));

    int end = memory_.needs_checkpoints() ? 0 : reach;
    const Piece * checkpoint = nullptr;
    for (const Found & found : known.checkpoints) {
        if (found.end >= end && found.end <= (found.piece.stands_alone ? most : reach)) {
            checkpoint = &found.piece;
            end = found.end;
        }
    }
    const int n_in_place = memory_.can_cut(text.id, n_kept) ? n_kept : 0;
    if (end < n_in_place + LEAST_GAIN && memory_.cut(text.id, n_in_place)) {
        return n_in_place;
    }

    const auto state = checkpoint ? payload_of(*checkpoint) : nullptr;
    if (checkpoint && !state) {
        return DAMAGED;
    }
    live.n_kept = 0; // from here on, the sequence changes
    if (live.n_donated > n_kept && end > n_kept) {
        n_kept = std::min(live.n_donated, end);
        memory_.share(live.donor, text.id, n_kept);
    }
    const bool needs_blocks = end > n_kept && memory_.has_blocks() && memory_.has_kv();
    for (int start = n_kept / BLOCK * BLOCK; needs_blocks && start < end; start += BLOCK) {
        const auto block = payload_of(known.blocks[start / BLOCK].piece);
        if (!block) {
            while ((start += BLOCK) < end) { // the others are checked too, so that this prompt replaces all that are damaged
                payload_of(known.blocks[start / BLOCK].piece);
            }
            return DAMAGED;
        }
        if (!memory_.append_block(text.id, start, *block)) {
            return 0;
        }
    }
    if (!checkpoint) {
        return memory_.cut(text.id, end) ? end : 0;
    }
    if (Piece * in_ram = ram_.covering(*checkpoint)) {
        ++in_ram->n_uses;
    }
    return memory_.load_checkpoint(text.id, *state, checkpoint->stands_alone, end) ? end : 0;
}

std::shared_ptr<const Bytes> PromptCache::payload_of(const Piece & piece) {
    return piece.payload ? piece.payload : folder_->load(piece);
}

std::vector<Piece> PromptCache::blocks_of(const lh_sequence & text) {
    std::vector<Piece> blocks;
    for (int start = 0; start < text.n_tokens; start += BLOCK) {
        const Key parent = blocks.empty() ? root_of(text) : blocks.back().key;
        blocks.push_back(new_piece(Piece::KV, parent, start, text.tokens + start, text.tokens + std::min(start + BLOCK, text.n_tokens)));
        blocks.back().stands_alone = memory_.has_blocks() && !memory_.needs_checkpoints();
        blocks.back().last_used = now_;
    }
    return blocks;
}

// Records the text in RAM, and begins a piece for its end, from the block that has `first_position`.
Piece PromptCache::record(const lh_sequence & text, Piece::Kind kind, int first_position) {
    const std::vector<Piece> blocks = blocks_of(text);
    for (const Piece & block : blocks) {
        ram_.insert(block);
    }
    const Piece & block = blocks[first_position / BLOCK];
    return new_piece(kind, block.parent, block.start, text.tokens + block.start, text.tokens + text.n_tokens);
}

void PromptCache::add_checkpoint(const lh_sequence & text, Bytes state, bool is_whole, int n_uses) {
    Piece checkpoint = record(text, Piece::CHECKPOINT, text.n_tokens - 1);
    checkpoint.stands_alone = is_whole;
    checkpoint.n_uses = n_uses;
    checkpoint.fill(std::move(state));
    if (is_whole) {
        ram_.remove(checkpoint); // one that is not
    }
    ram_.add(std::move(checkpoint), now_);
}

Piece PromptCache::newest_checkpoint(const lh_sequence & text) {
    const Known known = find(text);
    const auto is_usable = [](const Found & found) { return found.piece.payload && !found.piece.stands_alone; };
    const auto found = std::find_if(known.checkpoints.rbegin(), known.checkpoints.rend(), is_usable);
    return found == known.checkpoints.rend() ? Piece() : found->piece;
}

void PromptCache::prefilled(const lh_sequence & held) {
    if (ctx_->inner_checkpoints) {
        for (auto & [position, state] : std::exchange(ctx_->inner_checkpoints->taken[held.id], {})) {
            if (position < held.n_tokens) {
                add_checkpoint(first_tokens(held, position), std::move(state), false, std::max(0, plans_[held.id].expected_uses(position)));
            }
        }
    }
    if (const int n_uses = plans_[held.id].expected_uses(held.n_tokens); n_uses >= 0 && memory_.length(held.id) == held.n_tokens) {
        add_checkpoint(held, memory_.read_checkpoint(held.id, false), false, n_uses);
    }
    save(held, false);
}

void PromptCache::replied(const lh_sequence & text, int n_prompt) {
    if (ram_.budget() == 0) {
        return;
    }
    if (n_prompt > 0 && n_prompt < text.n_tokens && llama_vocab_type(vocab_) != LLAMA_VOCAB_TYPE_NONE) {
        Piece reply = record(text, Piece::REPLY, reply_anchor(vocab_, text.tokens, n_prompt));
        reply.n_prompt = n_prompt - reply.start;
        reply.fill({});
        ram_.add(std::move(reply), now_);
    }
    if (folder_) {
        const lh_sequence held = first_tokens(text, std::min(text.n_tokens, memory_.length(text.id)));
        take_final_checkpoint(held);
        save(held, false);
    }
}

void PromptCache::take_final_checkpoint(const lh_sequence & held) {
    const bool is_whole = !memory_.has_blocks();
    if (!(is_whole || memory_.needs_checkpoints()) || held.n_tokens < LEAST_GAIN || memory_.length(held.id) != held.n_tokens) {
        return;
    }
    for (const Found & found : find(held).checkpoints) {
        if (found.piece.stands_alone == is_whole && found.end > held.n_tokens - LEAST_GAIN) {
            return;
        }
    }
    add_checkpoint(held, memory_.read_checkpoint(held.id, is_whole), is_whole, 0);
}

void PromptCache::store(const lh_sequence & held, int from) {
    if (ram_.budget() == 0 || held.n_tokens < LEAST_GAIN) {
        return;
    }
    take_final_checkpoint(held);
    for (Piece & block : blocks_of(held)) {
        block.has_payload = block.end() > from;
        if (block.has_payload && !ram_.covering(block)) {
            std::optional<Bytes> cells = memory_.read_block(held.id, block.start, block.end());
            if (!cells) {
                break;
            }
            block.fill(std::move(*cells));
        }
        if (!ram_.add(std::move(block), now_)) {
            break;
        }
    }
    save(held, false);
}

// Unless it `waits`, what the disk is not ready for is left to the next call.
void PromptCache::save(const lh_sequence & held, bool waits) {
    if (!folder_) {
        return;
    }
    const auto is_ready = [&] {
        if (waits && folder_->is_behind()) {
            folder_->flush();
        }
        return !folder_->is_behind();
    };
    for (Piece & block : blocks_of(held)) {
        block.has_payload = true;
        if (!folder_->pieces().covering(block)) {
            std::optional<Bytes> cells = is_ready() ? memory_.read_block(held.id, block.start, block.end()) : std::nullopt;
            if (!cells) {
                return;
            }
            block.fill(std::move(*cells));
            if (!folder_->save(block)) {
                return;
            }
        }
        Siblings * siblings = ram_.after(block.parent, block.start);
        for (size_t index = 0; siblings && index < siblings->size(); ++index) {
            Piece & piece = (*siblings)[index];
            const int n_needed = int(piece.tokens.size()) - (piece.kind == Piece::REPLY);
            // Their payloads are in RAM anyway, so they need not wait.
            if (piece.kind != Piece::KV && piece.n_shared(held.tokens + block.start, held.n_tokens - block.start) >= n_needed &&
                !std::exchange(piece.was_offered_to_disk, true) && !folder_->pieces().covering(piece)) {
                folder_->save(piece);
            }
        }
    }
}

void PromptCache::flush(const lh_sequence & held) {
    if (folder_) {
        take_final_checkpoint(held);
        save(held, true);
        folder_->flush();
    }
}

void PromptCache::take_ram_from(PromptCache & older) {
    std::swap(ram_, older.ram_);
    std::swap(now_, older.now_);
}

void PromptCache::clear() {
    ram_.forget_if([](const Piece &) { return true; });
}

} // namespace lh
