// Records which experts a model chooses, and replays such a record through the cache's policy.
#include "llamahybrid.h"
#include "policy/policy.hpp"

#include <algorithm>
#include <cstdio>
#include <numeric>

namespace {

bool note_choices(ggml_tensor * node, bool asking, void * user_data) {
    int layer = -1, name_length = 0;
    if (std::sscanf(node->name, "ffn_moe_topk-%d%n", &layer, &name_length) != 1 || node->name[name_length]) {
        return !asking;
    }
    auto & record = *static_cast<lh_routing *>(user_data);
    if (!asking && layer < record.n_layer && node->ne[0] <= record.n_used) {
        int32_t & n_noted = record.n_noted[layer];
        for (int64_t token = 0; token < node->ne[1] && n_noted < record.n_tokens; ++token, ++n_noted) {
            int32_t * ids = record.ids + (size_t(layer) * record.n_tokens + n_noted) * record.n_used;
            ggml_backend_tensor_get(node, ids, token * node->nb[1], node->ne[0] * sizeof(int32_t));
        }
    }
    return true;
}

} // namespace

void lh_record_routing(llama_context_params * params, lh_routing * record) {
    params->cb_eval = note_choices;
    params->cb_eval_user_data = record;
}

uint64_t lh_replay(const lh_routing * record, const lh_replay_settings * settings, const int32_t * batch_sizes, float * scores, int32_t * hits) {
    lh::Pool pool{ std::vector<int>(record->n_layer), settings->n_slots, 1 };
    std::iota(pool.layers.begin(), pool.layers.end(), 0);
    const lh::PolicyTuning tuning = settings->plain ? lh::PolicyTuning{ 0, false } : lh::PolicyTuning{};
    lh::Policy policy(record->n_layer, settings->n_expert, { pool }, settings->uploads_per_token, tuning);
    policy.start_from({ scores, scores + policy.scores().size() });

    uint64_t n_uploads = 0;
    for (int first = 0; first < record->n_tokens; first += std::abs(*batch_sizes++)) {
        const int size = std::abs(*batch_sizes);
        policy.commit();
        n_uploads += policy.begin_batch(size, *batch_sizes < 0 ? 0 : 1).size();
        for (int layer = 0; layer < record->n_layer; ++layer) {
            const int32_t * ids = record->ids + (size_t(layer) * record->n_tokens + first) * record->n_used;
            // A layer without experts has none, and the last layer has none for most of a prompt.
            const int32_t * routed = std::find_if(ids, ids + size * record->n_used, [](int32_t id) { return id >= 0; });
            for (const int32_t * id = routed; id < ids + size * record->n_used; ++id) {
                hits[first + (id - ids) / record->n_used] += policy.slots_of(layer)[*id] != lh::NO_SLOT;
            }
            policy.count(layer, routed, record->n_used, size - int(routed - ids) / record->n_used);
        }
        n_uploads += policy.end_batch().size();
    }
    std::copy(policy.scores().begin(), policy.scores().end(), scores);
    return n_uploads;
}
