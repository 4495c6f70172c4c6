#include "draft/lengths.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace {

constexpr int LADDER[] = { 0, 1, 2, 3, 4, 5, 7, 11, 15, 23, 30 };
constexpr int HOLD = 48, TRIAL = 6;    // steps; every change of length rebuilds the graph
constexpr int SETTLING = 2;            // steps after that, which a GPU launches kernel by kernel
constexpr int GIVE_UP = 4;             // wrong drafts in a row end a trial, and three times as many end a hold
constexpr double TRIAL_SHARE = 0.008;  // of the time, may be lost to trials
constexpr double MARGIN = 1.03;        // a change must promise this much
constexpr double MEMORY = 0.985;       // of the acceptance counts, by step
constexpr double LATELY_RIGHT = 0.5;   // what is left of one accepted draft after about a hold
constexpr double MISS_MEMORY = 0.85;   // of the miss rate, by step
constexpr double PRIOR_ACCEPTANCE = 0.6, PRIOR_WEIGHT = 2;
constexpr double GUESSED_GROWTH = 0.3; // of a step's cost with each drafted token, until it is measured

} // namespace

lh_lengths::lh_lengths(int longest, int first) :
    adaptive_(first >= 0), length_(adaptive_ ? std::min(first, longest) : longest), best_(length_), drafted_(longest), accepted_(longest), steps_left_(TRIAL) {
    ladder_.assign(std::begin(LADDER), std::lower_bound(std::begin(LADDER), std::end(LADDER), longest));
    ladder_.push_back(longest);
}

int lh_lengths::choose(int n_left, int min_output) const {
    return n_left < min_output - 1 ? 0 : std::max(0, std::min(length_, n_left - 1));
}

void lh_lengths::note_time(int length, Step step) {
    if (const int rank = age_rank(length); rank < 0) {
        timings_.push_back({ length, {} });
    } else {
        std::rotate(timings_.begin() + rank, timings_.begin() + rank + 1, timings_.end());
    }
    Timing & timing = timings_.back();
    const bool is_settled = n_since_change_ >= SETTLING;
    n_since_change_ += !is_settled;
    if (is_settled && !std::exchange(timing.is_settled, true)) {
        timing.steps.clear();
    }
    if (is_settled == timing.is_settled) {
        timing.steps.push_back(step);
    }
    if (timing.steps.size() > 2 * TRIAL) {
        timing.steps.pop_front();
    }
    miss_rate_ = MISS_MEMORY * miss_rate_.value_or(step.miss_rate) + (1 - MISS_MEMORY) * step.miss_rate;
}

void lh_lengths::record(int asked, const int * accepted, int n_drafts, double seconds, double miss_rate) {
    if (!adaptive_ || (asked != 0 && asked != length_)) {
        return;
    }
    const int length = n_drafts > 0 ? asked : 0;
    note_time(length, { seconds, miss_rate });
    credit_ = std::min(credit_ + seconds * TRIAL_SHARE, seconds);

    double mean_accepted = 0;
    for (int draft = 0; draft < n_drafts; ++draft) {
        fade(MEMORY);
        for (int position = 0; position < std::min(accepted[draft] + 1, asked); ++position) {
            drafted_[position] += 1;
            accepted_[position] += position < accepted[draft];
        }
        mean_accepted += double(accepted[draft]) / n_drafts;
    }
    if (n_drafts > 0) {
        n_wrong_ = mean_accepted > 0 ? 0 : n_wrong_ + 1;
    }
    if (length == length_) {
        trial_seconds_ += seconds;
        trial_tokens_ += mean_accepted + 1;
        if (--steps_left_ == 0 || n_wrong_ >= GIVE_UP * (on_trial_ ? 1 : 3)) {
            choose_again();
        }
    }
}

void lh_lengths::choose_again() {
    // Wrong drafts cannot pay, even if the plain steps met a busier machine and seem slower.
    const bool is_useless = !drafted_.empty() && drafted_[0] > GIVE_UP && accepted_[0] < LATELY_RIGHT;
    if (is_useless) {
        best_ = 0;
    } else if (best_ > 0 || on_trial_) { // plain steps teach nothing about drafts
        double to_beat = rate(best_) * MARGIN;
        for (const int length : neighbours()) {
            if (rate(length) > to_beat) {
                to_beat = rate(best_ = length);
            }
        }
    }
    if (on_trial_) {
        credit_ -= std::max(0.0, trial_seconds_ - trial_tokens_ / rate(best_));
    }
    const int before = std::exchange(length_, best_);
    const bool must_hold = is_useless && on_trial_;
    on_trial_ = age_rank(best_) < 0;
    if (const auto other = on_trial_ || must_hold ? std::nullopt : worth_trying()) {
        length_ = *other;
        on_trial_ = true;
        fade(best_ > 0 ? 1 : 0.5);
    }
    n_since_change_ = length_ == before ? n_since_change_ : 0;
    steps_left_ = on_trial_ ? TRIAL : HOLD;
    trial_seconds_ = trial_tokens_ = n_wrong_ = 0;
}

std::optional<int> lh_lengths::worth_trying() const {
    if (age_rank(0) < 0) { // whether drafting pays at all is the first thing to know
        return 0;
    }
    const std::vector<int> near = neighbours();
    if (credit_ < 0 || near.empty()) {
        return std::nullopt;
    }
    return *std::min_element(near.begin(), near.end(), [&](int a, int b) { return age_rank(a) < age_rank(b); });
}

// Kernels favour some batch sizes, so from none it looks further.
std::vector<int> lh_lengths::neighbours() const {
    const int at = int(std::find(ladder_.begin(), ladder_.end(), best_) - ladder_.begin());
    std::vector<int> near;
    for (int step = 0; step < int(ladder_.size()); ++step) {
        if (step != at && (step == 0 || std::abs(step - at) <= (at > 0 ? 1 : 3))) {
            near.push_back(ladder_[step]);
        }
    }
    return near;
}

int lh_lengths::age_rank(int length) const {
    const auto found = std::find_if(timings_.begin(), timings_.end(), [&](const Timing & timing) { return timing.length == length; });
    return found == timings_.end() ? -1 : int(found - timings_.begin());
}

void lh_lengths::fade(double factor) {
    for (size_t position = 0; position < drafted_.size(); ++position) {
        drafted_[position] *= factor;
        accepted_[position] *= factor;
    }
}

double lh_lengths::rate(int length) const {
    double tokens = 1, reached = 1, acceptance = PRIOR_ACCEPTANCE;
    for (int position = 0; position < length; ++position) {
        acceptance = (accepted_[position] + PRIOR_WEIGHT * acceptance) / (drafted_[position] + PRIOR_WEIGHT);
        reached *= acceptance;
        tokens += reached;
    }
    return tokens / cost(length);
}

double lh_lengths::cost(int length) const {
    const Timing & nearest = *std::min_element(timings_.begin(), timings_.end(),
        [&](const Timing & a, const Timing & b) { return std::abs(a.length - length) < std::abs(b.length - length); });
    const double slope = seconds_of_misses() * (1 + nearest.length);
    std::vector<double> sorted;
    for (const Step & step : nearest.steps) {
        sorted.push_back(step.seconds + slope * (*miss_rate_ - step.miss_rate));
    }
    std::sort(sorted.begin(), sorted.end());
    const double limit = 1.5 * (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2; // stalls
    double mean = 0;
    for (const double seconds : sorted) {
        mean += std::min(seconds, limit) / double(sorted.size());
    }
    return std::max(mean, 1e-9) * (1 + GUESSED_GROWTH * length) / (1 + GUESSED_GROWTH * nearest.length);
}

// For a token that misses every expert: the least-squares slope among steps of equal length.
double lh_lengths::seconds_of_misses() const {
    double covariance = 0, variance = 0;
    for (const Timing & timing : timings_) {
        double mean = 0;
        for (const Step & step : timing.steps) {
            mean += step.miss_rate / double(timing.steps.size());
        }
        for (const Step & step : timing.steps) {
            const double misses = (step.miss_rate - mean) * (1 + timing.length) * timing.is_settled;
            covariance += misses * step.seconds;
            variance += misses * misses;
        }
    }
    return variance > 1e-6 ? std::max(0.0, covariance / variance) : 0;
}
