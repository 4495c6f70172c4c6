// The emulated machine's behaviour: streams whose work runs as late as the API allows, and its cost model.
#pragma once

#include "base/host_model.hpp"
#include "emulator/clock.hpp"
#include "emulator/host_cpu.hpp"
#include "emulator/kernels.hpp"

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <random>

namespace lh::emulator {

struct Card {
    size_t used_bytes = 0;
    CopyEngine to_device, to_host;
};

struct Stream {
    explicit Stream(Card & card) : card(card) {}

    struct Recording {
        uint64_t graph_uid = 0;
        std::shared_ptr<const Kernels> kernels;
        int n_runs = 0;
    };

    bool only_copies() const { return recordings.empty(); }

    Card & card;
    std::deque<std::function<void()>> queue;
    double time = 0;         // when the work that has run ends
    bool is_blocked = false; // by another stream's event
    std::map<const void *, Recording> recordings;
};

// A point in a stream.
struct Mark {
    Stream * stream;
    bool reached = false;
    double time = 0;
};

enum class Direction { TO_DEVICE, TO_HOST, ON_DEVICE };

struct Copy {
    Direction direction;
    void * to;
    const void * from;
    size_t size;
    std::string label;
};

class Emulator final : public HostModel, public CpuWatcher {
public:
    explicit Emulator(Machine description);

    const Machine machine;

    Card & card(int index) { return cards_[index]; }
    void * allocate(Card & card, size_t size); // null when the card is full
    void release(Card & card, void * memory, size_t size);
    size_t free_bytes(const Card & card);
    bool can_pin(size_t size);
    void pin(const void * memory, size_t size);
    void unpin(const void * memory);

    Stream * open_stream(Card & card);
    void close_stream(Stream * stream);
    void copy_async(Stream & stream, Copy copy);
    void copy_now(Card & card, const Copy & copy); // waits for no stream, as on CUDA
    void launch(Stream & stream, ggml_cgraph * graph);
    std::shared_ptr<Mark> record(Stream & stream);
    void wait_in_stream(Stream & stream, std::shared_ptr<Mark> mark);
    void wait_for(Stream & stream);
    void wait_for(Mark & mark);

    // Charges what the modelled CPU would have taken for a split of the real one.
    void ran_on_cpu(ggml_cgraph * graph, const CpuWork & nodes) override;
    void begin_batch() override;
    void multiplied(ggml_type type, size_t bytes, int n_tokens) override;
    void read(size_t bytes) override;
    void staged(size_t bytes) override;
    void updated_scores(size_t count) override;

    double now() override;
    const char * take_timeline() override;
    const char * instruction_set() const override { return "avx2"; } // it must not gain from the real CPU's VNNI

private:
    std::unique_lock<std::mutex> enter(double cost_us = 0);
    void charge_host(const char * label, double reference_seconds);
    void note_split(ggml_cgraph * graph);
    bool uploads_go_first();
    bool is_pinned(const void * memory) const;
    void run_until(Stream & stream, const Mark * mark);
    void run_queued(Stream & stream, const Mark * mark);
    void run_everything();
    double perform(Card & card, const Copy & copy, double ready, bool pageable, bool in_background);
    void block(const char * on_what, double until, bool sleeps = true);

    std::mutex mutex_;
    ggml_backend_ptr cpu_;
    std::vector<Card> cards_;
    std::list<Stream> streams_;
    std::map<const char *, size_t> pinned_;
    std::mt19937 random_;
    double now_ = 0;          // the host's clock, which all its threads share
    CpuWork reported_;        // by our ops, in the split that is running
    uint64_t newest_graph_ = 0;
    size_t n_unsampled_logits_ = 0;
    Timeline timeline_;
};

} // namespace lh::emulator
