#pragma once

#include "json.h"

namespace lh {

struct Candidate {
    int id;
    std::string bytes; // may be a part of a character
    float probability;
};

struct ScoredToken {
    Candidate chosen;
    std::vector<Candidate> likeliest;
    size_t offset = 0; // of its first character
};

// Keeps a reply's tokens until their text has been sent, so that those of a stop string are never reported.
class TokenQueue {
  public:
    explicit TokenQueue(size_t first_offset = 0) : n_characters_(first_offset) {}

    void add(ScoredToken token);
    void drop_last();
    // Those that begin within the reply's first `n_bytes`.
    std::vector<ScoredToken> take(size_t n_bytes = std::string::npos);

  private:
    std::vector<ScoredToken> waiting_;
    size_t n_characters_, n_bytes_taken_ = 0;
};

size_t count_characters(const std::string & utf8);

// A choice's "logprobs", in the shape of each route. `after_sampling` is llama.cpp's `post_sampling_probs`.
common_json chat_logprobs(const std::vector<ScoredToken> & tokens, bool after_sampling);
common_json completion_logprobs(const std::vector<ScoredToken> & tokens);

} // namespace lh
