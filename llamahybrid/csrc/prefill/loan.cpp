#include "prefill/loan.hpp"

#include <algorithm>

namespace lh {

bool is_overread(const ggml_tensor * experts) {
    constexpr int64_t CUDA_ROW_PADDING = 512;
    return ggml_is_quantized(experts->type) && experts->ne[0] % CUDA_ROW_PADDING != 0;
}

Loan::Loan(HybridCache & cache, int gpu) : cache_(cache), store_(*cache.store(gpu)) {
    const Layout & layout = cache.layout();
    const auto size = [&](int pool) { return layout.pools[pool].n_slots * layout.pools[pool].expert_bytes; };
    for (int pool = 0; pool < int(layout.pools.size()); ++pool) {
        if (layout.gpu_of_pool[pool] == gpu && (pool_ < 0 || size(pool) > size(pool_))) {
            pool_ = pool;
        }
    }
    for (const ggml_tensor * part : layout.layers[layout.pools[pool_].layers[0]].parts) {
        banks_.push_back(store_.bank(part));
    }
}

size_t Loan::most_bytes() const {
    const Pool & pool = cache_.layout().pools[pool_];
    return pool.n_slots * pool.expert_bytes;
}

std::optional<std::vector<std::pair<size_t, size_t>>> Loan::pack(const std::vector<Region *> & regions, int n_slots) const {
    std::vector<size_t> left;
    for (const ggml_tensor * bank : banks_) {
        left.push_back(n_slots * bank->nb[2]);
    }
    std::vector<std::pair<size_t, size_t>> places;
    for (const Region * region : regions) {
        const size_t bank = std::max_element(left.begin(), left.end()) - left.begin();
        const size_t size = GGML_PAD(region->size, ggml_backend_buffer_get_alignment(banks_[bank]->buffer));
        if (size > left[bank]) {
            return std::nullopt;
        }
        places.emplace_back(bank, n_slots * banks_[bank]->nb[2] - left[bank]);
        left[bank] -= size;
    }
    return places;
}

bool Loan::take(std::vector<Region *> regions) {
    std::stable_sort(regions.begin(), regions.end(), [](const Region * a, const Region * b) { return a->size > b->size; });
    const int most = cache_.layout().pools[pool_].n_slots;
    int n_slots = 0;
    while (!pack(regions, n_slots)) {
        if (++n_slots > most) {
            return false;
        }
    }
    cache_.lend(pool_, n_slots_ = n_slots);
    for (const ggml_tensor * bank : banks_) { // the same memory, but a backend must not take it for weights
        buffers_.push_back(*bank->buffer);
        buffers_.back().usage = GGML_BACKEND_BUFFER_USAGE_COMPUTE;
    }
    const auto places = *pack(regions, n_slots);
    for (size_t i = 0; i < regions.size(); ++i) {
        regions[i]->buffer = &buffers_[places[i].first];
        regions[i]->lender = banks_[places[i].first]->buffer;
        regions[i]->base = static_cast<char *>(banks_[places[i].first]->data) + places[i].second;
    }
    return true;
}

void Loan::give_back() {
    for (ggml_tensor * bank : banks_) {
        if (n_slots_ > 0 && is_overread(bank)) {
            ggml_backend_tensor_memset(bank, 0, 0, n_slots_ * bank->nb[2]);
        }
    }
    n_slots_ = 0;
}

} // namespace lh
