// Where llama.cpp must end a ubatch. A memory splits a batch through an interface that takes only a size, so the cuts
// reach the splitter through the thread, for as long as this object lives.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace lh {

class UbatchCuts {
public:
    // By a token's index in the batch.
    explicit UbatchCuts(std::vector<bool> is_last) : is_last_(std::move(is_last)), outer_(std::exchange(current(), this)) {}
    ~UbatchCuts() { current() = outer_; }
    UbatchCuts(const UbatchCuts &) = delete;
    UbatchCuts & operator=(const UbatchCuts &) = delete;

    static bool after(size_t token) { return current() && token < current()->is_last_.size() && current()->is_last_[token]; }

private:
    static const UbatchCuts *& current() {
        thread_local const UbatchCuts * cuts = nullptr;
        return cuts;
    }

    std::vector<bool> is_last_;
    const UbatchCuts * outer_;
};

} // namespace lh
