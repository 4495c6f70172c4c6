#include "prefill/loan.hpp"

#include <algorithm>

namespace lh {

Loan::Loan(HybridCache & cache, int gpu) : cache_(cache), pool_(cache.layout().largest_pool(gpu)) {
    for (size_t part = 0; part < cache.layout().parts_of(pool_).size(); ++part) {
        banks_.push_back(cache.bank(pool_, part));
    }
}

size_t Loan::most_bytes() const {
    return cache_.layout().n_own_slots(pool_) * cache_.layout().pools[pool_].expert_bytes;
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
    const int most = cache_.layout().n_own_slots(pool_);
    int n_slots = 0;
    while (!pack(regions, n_slots)) {
        if (++n_slots > most) {
            return false;
        }
    }
    n_slots_ = n_slots;
    cache_.withdraw(pool_, slots_from(0, n_slots_));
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
    cache_.restore(pool_, slots_from(0, n_slots_));
    n_slots_ = 0;
}

} // namespace lh
