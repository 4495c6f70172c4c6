// Finds what a model's private part holds for us, from the model's address.
#pragma once

#include <map>
#include <memory>
#include <mutex>

struct llama_model;

namespace lh {

template <typename Value> class PerModel {
public:
    // The model must keep the result for as long as it lives.
    std::shared_ptr<Value> add(const llama_model & model, std::shared_ptr<Value> value) {
        std::lock_guard lock(mutex_);
        values_[&model] = value;
        return value;
    }

    // Null if it has none.
    std::shared_ptr<Value> find(const llama_model & model) {
        std::lock_guard lock(mutex_);
        const auto found = values_.find(&model);
        return found == values_.end() ? nullptr : found->second.lock();
    }

private:
    std::mutex mutex_;
    std::map<const llama_model *, std::weak_ptr<Value>> values_;
};

} // namespace lh
