// Continues as the text did after the longest earlier match of its end.
#include "llamahybrid.h"

#include <algorithm>

int lh_draft_ngram(const int32_t * tokens, int n_tokens, int32_t token, int length, bool only_if_sure, int32_t * draft) {
    constexpr int SHORTEST_MATCH = 3, LONGEST_MATCH = 16, ENOUGH_FOR_ANY_DRAFT = 6;
    int best_end = 0, longest = 0;
    for (int end = n_tokens - 1; end >= 0 && longest < LONGEST_MATCH; --end) {
        int matched = tokens[end] == token;
        while (matched > 0 && matched < LONGEST_MATCH && matched <= end && tokens[end - matched] == tokens[n_tokens - matched]) {
            ++matched;
        }
        if (matched > longest) {
            best_end = end;
            longest = matched;
        }
    }
    if (longest < (only_if_sure ? LONGEST_MATCH : std::clamp(length, SHORTEST_MATCH, ENOUGH_FOR_ANY_DRAFT))) {
        return 0;
    }
    // A match that runs into the present repeats, which also keeps the batch's size steady.
    for (int i = 0; i < length; ++i) {
        const int from = best_end + 1 + i % (n_tokens - best_end);
        draft[i] = from < n_tokens ? tokens[from] : token;
    }
    return length;
}
