// A batch that runs layer by layer lasts for seconds. So a prompt gets one only while no other slot waits, and it then
// reports its progress and can be stopped.
#pragma once

#include "llamahybrid.h"
#include "server/stopping.hpp"

#include <atomic>
#include <functional>

namespace lh {

inline int most_tokens_in_batch(const llama_context * ctx, size_t n_busy_slots) {
    return n_busy_slots > 1 ? lh_get_pass_facts(ctx).shared_batch : int(llama_n_batch(ctx));
}

class LongPrompt {
public:
    static constexpr int STOPPED = 2; // llama_decode's status

    // Before a batch that holds only this task's prompt, or with -1 before any other.
    void expect(int task) {
        task_ = task;
        is_cancelled_ = false;
    }

    // From any thread.
    void cancel(int task) { is_cancelled_ = is_cancelled_ || task == task_; }

    // `report` gets the batch's tokens that are done.
    int run(llama_context * ctx, const std::function<int()> & decode, const std::function<void(int)> & report) {
        if (task_ < 0) {
            return decode();
        }
        int n_reported = 0;
        std::function<bool(int)> go_on = [&](int n_done) {
            if (n_done >= n_reported + int(llama_n_ubatch(ctx))) {
                report(n_reported = n_done);
            }
            return !is_cancelled_ && !server_is_stopping;
        };
        const lh_pass_watcher watcher = { [](void * user, int n_done) { return (*static_cast<decltype(go_on) *>(user))(n_done); }, &go_on };
        struct Unwatch {
            llama_context * ctx;
            ~Unwatch() { lh_watch_passes(ctx, nullptr); }
        } unwatch{ ctx };
        lh_watch_passes(ctx, &watcher);
        return decode();
    }

private:
    std::atomic<int> task_{ -1 };
    std::atomic<bool> is_cancelled_{ false };
};

} // namespace lh
