// Shares numbered tasks among the threads of a ggml op, which has no barrier of its own.
#pragma once

#include <atomic>
#include <thread>

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif

namespace lh {

class Stage {
public:
    // Takes tasks as they come free, and returns when all are done. It waits only for threads
    // that hold a task, so one that starts late delays nobody.
    template <typename Task> void run(int n_tasks, Task task) {
        int n_mine = 0;
        for (int index; (index = next_.fetch_add(1, std::memory_order_relaxed)) < n_tasks; ++n_mine) {
            task(index);
        }
        done_.fetch_add(n_mine, std::memory_order_release);
        for (int spins = 0; done_.load(std::memory_order_acquire) < n_tasks; ++spins) {
            relax(spins);
        }
    }

    // Only once every thread has left.
    void reset() {
        next_.store(0, std::memory_order_relaxed);
        done_.store(0, std::memory_order_relaxed);
    }

private:
    static void relax(int spins) {
        if (spins > 4096) { // the other thread has probably lost its core
            std::this_thread::yield();
        }
#if defined(__x86_64__) || defined(_M_X64)
        _mm_pause();
#endif
    }

    alignas(64) std::atomic<int> next_{ 0 };
    alignas(64) std::atomic<int> done_{ 0 };
};

} // namespace lh
