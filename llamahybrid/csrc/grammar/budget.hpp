#pragma once

#include <cstddef>
#include <stdexcept>

namespace lh {

// What a grammar cannot hold. Callers refuse the request or, where a schema is only a hint, go without.
struct BeyondGrammar : std::invalid_argument {
    using std::invalid_argument::invalid_argument;
};

// Bounds the work on one schema. It counts steps and not time, so every machine refuses the same schemas.
class Budget {
  public:
    static constexpr size_t MAX_STEPS = 8000000; // about a quarter of a second

    void spend(size_t n_steps) {
        if ((spent_ += n_steps) > MAX_STEPS) {
            throw BeyondGrammar("its grammar would be too large");
        }
    }
    size_t spent() const { return spent_; }

  private:
    size_t spent_ = 0;
};

} // namespace lh
