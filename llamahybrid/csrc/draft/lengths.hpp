// Says how many tokens to draft: none near a reply's end, and otherwise the number that has lately
// given the most tokens a second, down to none. A step's time depends much on its cache misses, which come
// and go, so each length is priced at the present miss rate and not at the one that it happened to meet.
#pragma once

#include <deque>
#include <optional>
#include <vector>

struct lh_lengths {
    // A negative `first` fixes the length at `longest`.
    lh_lengths(int longest, int first);

    // `n_left` tokens may follow the one that the draft starts from.
    int choose(int n_left, int min_output) const;
    // `accepted` has a count for each of the step's drafts. A drafter may have offered none.
    void record(int asked, const int * accepted, int n_drafts, double seconds, double miss_rate);

private:
    struct Step {
        double seconds, miss_rate;
    };

    struct Timing {
        int length;
        std::deque<Step> steps;
        bool is_settled = false; // or its steps are those that rebuilt the graph
    };

    void note_time(int length, Step step);
    void choose_again();
    std::optional<int> worth_trying() const;
    std::vector<int> neighbours() const;
    int age_rank(int length) const; // -1 if it has never run
    void fade(double factor);
    double rate(int length) const;
    double cost(int length) const;
    double seconds_of_misses() const;

    bool adaptive_;
    int length_, best_;
    std::vector<int> ladder_;
    std::vector<Timing> timings_;       // the least recently run comes first
    std::vector<double> drafted_, accepted_; // by position
    bool on_trial_ = true;
    int steps_left_, n_wrong_ = 0, n_since_change_ = 0;
    std::optional<double> miss_rate_;
    double trial_seconds_ = 0, trial_tokens_ = 0, credit_ = 0;
};
