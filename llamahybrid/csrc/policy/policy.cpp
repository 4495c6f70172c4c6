#include "policy/policy.hpp"

#include "llamahybrid.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <limits>
#include <numeric>
#include <utility>

namespace lh {

namespace {

constexpr int VACANT = -1, WITHDRAWN = -2;

constexpr float DECAY = 0.99f;
constexpr float FORGOTTEN = 1e-6f; // flushed to zero long before it is a slow subnormal

// A prompt may change the topic, so its first tokens make the scores before it fade fast.
constexpr float FADING = 0.9f, MOST_FADED = 0.1f;
// Within a prompt, an upload holds the next batch up, and must save that batch more than it costs.
constexpr float MID_PROMPT_MARGIN = 8;

// Decoding and verification want logits for every token; a prompt wants them for its last.
bool is_prompt(int n_tokens, int n_outputs) {
    return n_tokens >= LH_OFFLOAD_BATCH || n_outputs == 0 || n_tokens - n_outputs >= 4;
}

} // namespace

Policy::Policy(int n_layer, int n_expert, std::vector<Pool> pools, double bytes_per_token, PolicyTuning tuning) :
    n_expert_(n_expert),
    pools_(std::move(pools)),
    bytes_per_token_(bytes_per_token),
    tuning_(tuning),
    pool_of_(n_layer, -1),
    scores_(size_t(n_layer) * n_expert),
    slot_of_(scores_.size(), NO_SLOT),
    counted_(n_layer) {
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
        tenants_.emplace_back(pools_[pool].n_slots, VACANT);
        largest_expert_ = std::max(largest_expert_, double(pools_[pool].expert_bytes));
        for (int layer : pools_[pool].layers) {
            pool_of_[layer] = int(pool);
        }
    }
}

std::vector<Swap> Policy::start_from(std::vector<float> scores) {
    scores_ = std::move(scores);
    return swap_in_best(0);
}

std::vector<Swap> Policy::fill() {
    std::vector<Swap> swaps;
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
        int slot = 0;
        for (const int layer : pools_[pool].layers) {
            for (const int expert : absent(layer)) {
                while (slot < pools_[pool].n_slots && tenants_[pool][slot] != VACANT) {
                    ++slot;
                }
                if (slot < pools_[pool].n_slots) {
                    swaps.push_back(take_slot(int(index({ layer, expert })), slot));
                }
            }
        }
    }
    return swaps;
}

std::vector<Swap> Policy::begin_batch(int n_tokens, int n_outputs) {
    n_tokens_ = n_tokens;
    starts_prompt_ = !in_prompt_ && is_prompt(n_tokens, n_outputs);
    in_prompt_ = in_prompt_ || starts_prompt_;
    ends_prompt_ = in_prompt_ && n_outputs > 0;
    std::fill(counted_.begin(), counted_.end(), false);
    // A prompt will change the scores so much that swapping before it is wasted.
    std::vector<int> missed = std::exchange(missed_, {});
    if (std::exchange(warm_up_pending_, false) && !in_prompt_) {
        return warm_up();
    }
    return in_prompt_ ? std::vector<Swap>() : swap_in(std::move(missed), credit_, tuning_.margin);
}

// To refill all the restored slots at once would hold the reply up.
std::vector<Swap> Policy::warm_up() {
    if (refill_bytes_ == 0) {
        return swap_in_best(tuning_.margin);
    }
    std::vector<Swap> swaps = swap_in_best(tuning_.margin, refill_bytes_);
    double bytes = 0;
    for (const Swap & swap : swaps) {
        bytes += double(pools_[pool_of_[swap.in.layer]].expert_bytes);
    }
    warm_up_pending_ = bytes >= refill_bytes_ / 2;
    refill_bytes_ = warm_up_pending_ ? refill_bytes_ : 0;
    return swaps;
}

void Policy::count(int layer, const int32_t * ids, int n_used, int n_tokens) {
    if (in_prompt_ && !tuning_.heeds_prompts) {
        return;
    }
    // By this layer's own tokens: the last layer sees only those of a prompt that want logits.
    const float faded = starts_prompt_ ? std::max(MOST_FADED, std::pow(FADING, float(n_tokens))) : 1;
    decay(layer, faded * std::pow(DECAY, float(n_tokens)));
    float gain = 1;
    for (int token = n_tokens - 1; token >= 0 && gain > FORGOTTEN; --token, gain *= DECAY) {
        for (int k = 0; k < n_used; ++k) {
            const size_t at = index({ layer, ids[token * n_used + k] });
            scores_[at] += gain;
            if (slot_of_[at] == NO_SLOT && !in_prompt_) {
                missed_.push_back(int(at));
            }
        }
    }
    counted_[layer] = true;
}

std::vector<Swap> Policy::end_batch() {
    if (in_prompt_) {
        in_prompt_ = !ends_prompt_;
        const bool warms_up = tuning_.heeds_prompts && bytes_per_token_ > 0;
        warm_up_pending_ = warms_up && ends_prompt_; // so that the first token does not wait for it
        return warms_up && !ends_prompt_ ? swap_in_best(MID_PROMPT_MARGIN) : std::vector<Swap>();
    }
    for (const Pool & pool : pools_) {
        for (int layer : pool.layers) {
            if (!counted_[layer]) { // it bypasses the cache, so its slots should go to others
                decay(layer, DECAY);
            }
        }
    }
    // Credit is saved up only as far as an expert larger than the budget needs it.
    const double earned = bytes_per_token_ * n_tokens_;
    credit_ = std::min(credit_ + earned, std::max(earned, largest_expert_));
    return {};
}

std::vector<Swap> Policy::commit() {
    for (const Swap & swap : uploading_) {
        slot_of_[index(swap.in)] = swap.slot;
    }
    return std::exchange(uploading_, {});
}

std::vector<Swap> Policy::claim_coldest(int layer, const std::vector<int> & experts, int running_layer) {
    const std::vector<int> & tenants = tenants_[pool_of_[layer]];
    std::vector<std::pair<float, int>> coldest; // score and slot
    for (int slot = 0; slot < int(tenants.size()); ++slot) {
        if (const int tenant = tenants[slot]; tenant == VACANT) {
            coldest.emplace_back(-1.0f, slot);
        } else if (const int owner = expert_at(tenant).layer; tenant != WITHDRAWN && owner != layer && owner != running_layer) {
            coldest.emplace_back(scores_[tenant], slot);
        }
    }
    std::sort(coldest.begin(), coldest.end());
    std::vector<Swap> swaps;
    for (size_t i = 0; i < std::min(experts.size(), coldest.size()); ++i) {
        swaps.push_back(take_slot(int(index({ layer, experts[i] })), coldest[i].second));
    }
    return swaps;
}

std::vector<Swap> Policy::displace(int layer, const std::vector<int> & experts, const std::vector<int> & n_uses) {
    std::vector<std::pair<int, int>> least_used; // uses and slot
    for (int expert = 0; expert < n_expert_ && !experts.empty(); ++expert) {
        if (const int slot = slots_of(layer)[expert]; slot != NO_SLOT) {
            least_used.emplace_back(n_uses[expert], slot);
        }
    }
    std::sort(least_used.begin(), least_used.end());
    std::vector<Swap> swaps;
    for (size_t i = 0; i < std::min(experts.size(), least_used.size()) && 2 * least_used[i].first < n_uses[experts[i]]; ++i) {
        swaps.push_back(take_slot(int(index({ layer, experts[i] })), least_used[i].second));
    }
    return swaps;
}

std::vector<std::pair<int, int>> Policy::withdraw(int pool, const std::vector<int> & slots) {
    std::vector<int> & tenants = tenants_[pool], ranked;
    std::copy_if(tenants.begin(), tenants.end(), std::back_inserter(ranked), [](int tenant) { return tenant >= 0; });
    std::sort(ranked.begin(), ranked.end(), [&](int a, int b) { return scores_[a] != scores_[b] ? scores_[a] > scores_[b] : a < b; });
    for (const size_t n_left = n_usable_slots(pool) - slots.size(); ranked.size() > n_left; ranked.pop_back()) {
        tenants[std::exchange(slot_of_[ranked.back()], NO_SLOT)] = VACANT;
    }
    std::vector<int> leaving;
    for (const int slot : slots) {
        if (const int tenant = std::exchange(tenants[slot], WITHDRAWN); tenant != VACANT) {
            leaving.push_back(tenant);
        }
    }
    std::vector<std::pair<int, int>> moves;
    auto vacancy = tenants.begin();
    for (const int tenant : leaving) {
        *(vacancy = std::find(vacancy, tenants.end(), VACANT)) = tenant;
        const int to = int(vacancy - tenants.begin());
        moves.emplace_back(std::exchange(slot_of_[tenant], to), to);
    }
    return moves;
}

void Policy::restore(int pool, const std::vector<int> & slots, double refill_bytes) {
    for (const int slot : slots) {
        tenants_[pool][slot] = VACANT;
        refill_bytes_ = std::max(refill_bytes, 2 * largest_expert_);
    }
}

int Policy::n_usable_slots(int pool) const {
    return pools_[pool].n_slots - int(std::count(tenants_[pool].begin(), tenants_[pool].end(), WITHDRAWN));
}

// No more than the layer's share of the slots, as the later layers would only take the rest away again.
std::vector<Swap> Policy::keep_best(int layer, const int32_t * at_hand) {
    const int pool = pool_of_[layer];
    std::vector<std::pair<float, int>> coldest; // the score to beat, and the slot
    for (int slot = 0; slot < pools_[pool].n_slots; ++slot) {
        if (const int tenant = tenants_[pool][slot]; tenant == VACANT || (tenant != WITHDRAWN && expert_at(tenant).layer <= layer)) {
            coldest.emplace_back(tenant < 0 || scores_[tenant] == 0 ? 0.0f : scores_[tenant] + tuning_.margin, slot);
        }
    }
    std::sort(coldest.begin(), coldest.end());
    const size_t n_layers = pools_[pool].layers.size(), share = (n_usable_slots(pool) + n_layers - 1) / n_layers;
    size_t n_kept = 0;
    for (const int expert : absent(layer)) {
        if (at_hand[expert] != NO_SLOT && n_kept < std::min(share, coldest.size()) && score({ layer, expert }) > coldest[n_kept].first) {
            take_slot(int(index({ layer, expert })), coldest[n_kept++].second);
        }
    }
    return commit();
}

void Policy::end_pass() {
    in_prompt_ = !ends_prompt_;
    warm_up_pending_ = bytes_per_token_ > 0 && ends_prompt_;
}

std::vector<int> Policy::absent(int layer) const {
    std::vector<int> experts;
    for (int expert = 0; expert < n_expert_; ++expert) {
        if (slots_of(layer)[expert] == NO_SLOT) {
            experts.push_back(expert);
        }
    }
    const float * scores = &scores_[index({ layer, 0 })];
    std::stable_sort(experts.begin(), experts.end(), [&](int a, int b) { return scores[a] > scores[b]; });
    return experts;
}

Swap Policy::take_slot(int at, int slot) {
    const int evicted = std::exchange(tenants_[pool_of_[at / n_expert_]][slot], at);
    if (evicted >= 0) {
        slot_of_[evicted] = NO_SLOT;
    }
    return uploading_.emplace_back(Swap{ expert_at(at), evicted >= 0 ? expert_at(evicted) : ExpertId{}, slot });
}

void Policy::decay(int layer, float factor) {
    float * row = &scores_[index({ layer, 0 })];
    for (int expert = 0; expert < n_expert_; ++expert) {
        const float score = row[expert] * factor;
        row[expert] = score < FORGOTTEN ? 0.0f : score;
    }
}

std::vector<Swap> Policy::swap_in_best(float margin, double credit) {
    std::vector<int> candidates;
    for (int at = 0; at < int(scores_.size()); ++at) {
        if (scores_[at] > 0 && slot_of_[at] == NO_SLOT && pool_of_[at / n_expert_] >= 0) {
            candidates.push_back(at);
        }
    }
    return swap_in(std::move(candidates), credit, margin);
}

std::vector<Swap> Policy::swap_in(std::vector<int> candidates, double & credit, float margin) {
    // Ties break by index, so that residency repeats from run to run.
    std::sort(candidates.begin(), candidates.end(),
              [&](int a, int b) { return scores_[a] != scores_[b] ? scores_[a] > scores_[b] : a < b; });
    candidates.erase(std::unique(candidates.begin(), candidates.end()), candidates.end());

    using Victim = std::pair<float, int>; // score and slot
    constexpr float FREE = -std::numeric_limits<float>::infinity();
    std::vector<std::vector<Victim>> coldest(pools_.size());
    for (size_t pool = 0; pool < pools_.size() && !candidates.empty(); ++pool) {
        for (int slot = 0; slot < pools_[pool].n_slots; ++slot) {
            const int tenant = tenants_[pool][slot];
            const float score = tenant < 0 || scores_[tenant] == 0 ? FREE : scores_[tenant];
            if (tenant != WITHDRAWN && score + margin < scores_[candidates.front()]) {
                coldest[pool].emplace_back(score, slot);
            }
        }
        std::make_heap(coldest[pool].begin(), coldest[pool].end(), std::greater<>());
    }

    std::vector<Swap> swaps;
    for (int at : candidates) {
        const int pool = pool_of_[at / n_expert_];
        std::vector<Victim> & heap = coldest[pool];
        const bool affordable = double(pools_[pool].expert_bytes) <= credit;
        if (slot_of_[at] != NO_SLOT || !affordable || heap.empty() || scores_[at] <= heap.front().first + margin) {
            continue;
        }
        const int slot = heap.front().second;
        std::pop_heap(heap.begin(), heap.end(), std::greater<>());
        heap.pop_back();

        swaps.push_back(take_slot(at, slot));
        credit -= double(pools_[pool].expert_bytes);
    }
    return swaps;
}

} // namespace lh
