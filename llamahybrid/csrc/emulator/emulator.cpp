#include "emulator/emulator.hpp"

#include "ggml-impl.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace lh::emulator {

namespace {

constexpr std::align_val_t ALIGNMENT{ 256 };
constexpr size_t STAGED_AT_ONCE = 64 * 1024; // CUDA copies this much pageable memory aside and returns
constexpr double STAGED_TRAFFIC = 3;         // a staged byte is read, written and read again
constexpr double BOOKINGS_KEPT = 0.005;

} // namespace

Emulator::Emulator(Machine description) :
    machine(std::move(description)),
    cpu_(unwatched_cpu_backend()),
    cards_(size_t(machine.devices)),
    random_(uint32_t(machine.seed)),
    timeline_(machine.timeline > 0) {}

std::unique_lock<std::mutex> Emulator::enter(double cost_us) {
    std::unique_lock lock(mutex_);
    now_ += cost_us * MICRO;
    return lock;
}

void * Emulator::allocate(Card & card, size_t size) {
    const auto lock = enter();
    void * memory = double(card.used_bytes + size) > machine.vram_mib * (1 << 20) ? nullptr : operator new(size, ALIGNMENT, std::nothrow);
    if (memory) {
        card.used_bytes += size;
        std::memset(memory, 0xff, size); // NaN as a float, -1 as an id
    }
    return memory;
}

void Emulator::release(Card & card, void * memory, size_t size) {
    const auto lock = enter();
    run_everything(); // as cudaFree does
    card.used_bytes -= size;
    operator delete(memory, ALIGNMENT);
}

size_t Emulator::free_bytes(const Card & card) {
    const auto lock = enter();
    return size_t(machine.vram_mib * (1 << 20)) - card.used_bytes;
}

bool Emulator::can_pin(size_t size) {
    const auto lock = enter();
    for (const auto & [start, n_bytes] : pinned_) {
        size += n_bytes;
    }
    return double(size) <= machine.pinned_mib * (1 << 20);
}

void Emulator::pin(const void * memory, size_t size) {
    const auto lock = enter();
    pinned_[static_cast<const char *>(memory)] = size;
}

void Emulator::unpin(const void * memory) {
    const auto lock = enter();
    run_everything();
    pinned_.erase(static_cast<const char *>(memory));
}

bool Emulator::is_pinned(const void * memory) const {
    const char * address = static_cast<const char *>(memory);
    const auto after = pinned_.upper_bound(address);
    return after != pinned_.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

Stream * Emulator::open_stream(Card & card) {
    const auto lock = enter();
    return &streams_.emplace_back(card);
}

void Emulator::close_stream(Stream * stream) {
    const auto lock = enter();
    run_everything();
    streams_.remove_if([&](const Stream & other) { return &other == stream; });
}

bool Emulator::uploads_go_first() {
    return machine.order == Order::MIXED ? random_() % 2 == 0 : machine.order == Order::UPLOADS_FIRST;
}

void Emulator::run_until(Stream & stream, const Mark * mark) {
    if (stream.only_copies() && !stream.queue.empty() && !uploads_go_first()) {
        for (Stream & other : streams_) {
            if (!other.only_copies() && !other.is_blocked) {
                run_queued(other, nullptr);
            }
        }
    }
    run_queued(stream, mark);
}

void Emulator::run_queued(Stream & stream, const Mark * mark) {
    while (!stream.queue.empty() && !(mark && mark->reached)) {
        const std::function<void()> work = std::move(stream.queue.front());
        stream.queue.pop_front();
        work();
    }
}

void Emulator::run_everything() {
    for (Stream & stream : streams_) {
        run_until(stream, nullptr);
    }
}

// Returns when the copy ends.
double Emulator::perform(Card & card, const Copy & copy, double ready, bool pageable, bool in_background) {
    std::memmove(copy.to, copy.from, copy.size);
    const double bytes = double(copy.size);
    if (copy.direction == Direction::ON_DEVICE) {
        const double end = ready + machine.kernel_us * MICRO + 2 * bytes / (machine.vram_gbps * GIGA);
        timeline_.add("on-device", copy.label, ready, end, copy.size);
        return end;
    }
    const bool to_device = copy.direction == Direction::TO_DEVICE;
    const double gbps = std::min({ machine.pcie_gbps, machine.ram_gbps, pageable ? std::min(machine.pageable_gbps, machine.pageable_share * machine.pcie_gbps) : machine.pcie_gbps });
    const double duration = machine.pcie_us * MICRO + bytes / (gbps * GIGA);
    CopyEngine & engine = to_device || machine.copy_engines == 1 ? card.to_device : card.to_host;
    engine.forget_before(std::min(ready, now_) - BOOKINGS_KEPT);
    const double start = engine.book(ready, duration, bytes * (pageable ? STAGED_TRAFFIC : 1));
    timeline_.add(!to_device ? "to-host" : in_background ? "to-device-background" : "to-device", copy.label, start, start + duration, copy.size);
    return start + duration;
}

// A call that finds nothing to wait for returns as quickly as any other.
void Emulator::block(const char * on_what, double until, bool sleeps) {
    const double start = now_;
    if (until > start) {
        now_ = until + (sleeps ? machine.wait_us * MICRO : 0);
    }
    timeline_.add("wait", on_what, start, now_);
}

void Emulator::copy_async(Stream & stream, Copy copy) {
    const auto lock = enter(machine.call_us);
    const bool to_device = copy.direction == Direction::TO_DEVICE;
    const bool pageable = copy.direction != Direction::ON_DEVICE && !is_pinned(to_device ? copy.from : copy.to);
    const bool blocks = pageable && !(to_device && copy.size <= STAGED_AT_ONCE);
    std::shared_ptr<std::string> staged;
    if (pageable && !blocks) {
        staged = std::make_shared<std::string>(static_cast<const char *>(copy.from), copy.size);
        copy.from = staged->data();
    }
    stream.queue.push_back([this, &stream, copy, staged, pageable, issued = now_] {
        stream.time = perform(stream.card, copy, std::max(issued, stream.time), pageable, stream.only_copies());
    });
    if (blocks) {
        run_until(stream, nullptr);
        block("pageable copy", stream.time, /* sleeps */ false); // the thread is busy staging
    } else if (stream.only_copies() && uploads_go_first()) {
        run_queued(stream, nullptr);
    }
}

void Emulator::copy_now(Card & card, const Copy & copy) {
    const auto lock = enter(machine.call_us);
    const bool pageable = !is_pinned(copy.direction == Direction::TO_DEVICE ? copy.from : copy.to);
    block("copy", perform(card, copy, now_, pageable, false));
}

void Emulator::launch(Stream & stream, ggml_cgraph * graph) {
    const auto lock = enter();
    if (ggml_graph_n_nodes(graph) == 0) {
        return;
    }
    note_split(graph);
    Stream::Recording & recording = stream.recordings[ggml_graph_node(graph, 0)];
    if (graph->uid == 0 || graph->uid != recording.graph_uid) {
        auto kernels = std::make_shared<const Kernels>(graph);
        const bool same = recording.kernels && recording.kernels->same_launches(*kernels);
        recording = { graph->uid, std::move(kernels), same ? recording.n_runs : 0 };
    }
    // CUDA launches a new split kernel by kernel, captures it when it comes again, and replays it from then on.
    const int n_earlier = std::exchange(recording.n_runs, std::min(recording.n_runs + 1, 2));
    const double first_kernel = now_ + machine.launch_us * MICRO;
    now_ += ((n_earlier < 2 ? machine.launch_us * double(recording.kernels->count()) : 0) + (n_earlier > 0 ? machine.replay_us : 0)) * MICRO;
    const double first_launched = n_earlier == 0 ? first_kernel : now_;
    stream.queue.push_back([this, &stream, kernels = recording.kernels, first_launched, last_launched = now_] {
        const double start = std::max(stream.time, first_launched);
        set_threads(cpu_.get(), n_host_threads());
        stream.time = std::max(start + kernels->run(cpu_.get(), machine), last_launched);
        timeline_.add("kernels", kernels->label(), start, stream.time, 0, kernels->count());
    });
}

std::shared_ptr<Mark> Emulator::record(Stream & stream) {
    const auto lock = enter(machine.call_us);
    auto mark = std::make_shared<Mark>(Mark{ &stream });
    stream.queue.push_back([mark] { *mark = { mark->stream, true, mark->stream->time }; });
    return mark;
}

void Emulator::wait_in_stream(Stream & stream, std::shared_ptr<Mark> mark) {
    const auto lock = enter(machine.call_us);
    stream.queue.push_back([this, &stream, mark] {
        if (!mark->reached) {
            stream.is_blocked = true;
            run_until(*mark->stream, mark.get());
            stream.is_blocked = false;
        }
        stream.time = std::max(stream.time, mark->time);
    });
}

void Emulator::wait_for(Stream & stream) {
    const auto lock = enter(machine.call_us);
    run_until(stream, nullptr);
    block("stream", stream.time);
}

void Emulator::wait_for(Mark & mark) {
    const auto lock = enter(machine.call_us);
    if (!mark.reached) {
        run_until(*mark.stream, &mark);
    }
    block("event", mark.time);
}

void Emulator::charge_host(const char * label, double reference_seconds) {
    const double start = std::exchange(now_, now_ + reference_seconds / core_speed(machine));
    timeline_.add("host", label, start, now_);
}

// The scheduler numbers its splits as it makes them, and a graph that is reused keeps its numbers.
void Emulator::note_split(ggml_cgraph * graph) {
    if (graph->uid > newest_graph_) {
        newest_graph_ = graph->uid;
        charge_host("new graph", NEW_NODE_SECONDS * graph->n_nodes);
    }
    for (int i = 0; i < graph->n_nodes; ++i) {
        n_unsampled_logits_ += std::strcmp(graph->nodes[i]->name, "result_output") ? 0 : size_t(ggml_nelements(graph->nodes[i]));
    }
}

void Emulator::begin_batch() {
    const auto lock = enter();
    charge_host("batch", BATCH_SECONDS + LOGIT_SECONDS * double(std::exchange(n_unsampled_logits_, 0)));
}

void Emulator::multiplied(ggml_type type, size_t bytes, int n_tokens) {
    const auto lock = enter();
    reported_.add_product(type, bytes, n_tokens, /* fused */ true);
    reported_.ram_share = machine.fused_ram_share;
}

void Emulator::read(size_t bytes) {
    const auto lock = enter();
    reported_.weight_bytes += bytes;
    reported_.ram_share = 1;
}

void Emulator::staged(size_t bytes) {
    const auto lock = enter();
    const double start = std::exchange(now_, now_ + double(bytes) / (machine.pageable_gbps * GIGA));
    timeline_.add("host", "staging", start, now_, bytes);
}

void Emulator::updated_scores(size_t count) {
    const auto lock = enter();
    charge_host("scores", SCORE_SECONDS * double(count));
}

void Emulator::ran_on_cpu(ggml_cgraph * graph, const CpuWork & nodes) {
    const auto lock = enter();
    note_split(graph);
    const CpuWork ours = std::exchange(reported_, {});
    const double bytes = double(nodes.weight_bytes + ours.weight_bytes);
    const double ram_gbps = machine.ram_gbps * (ours.ram_share > 0 ? ours.ram_share : machine.stock_ram_share);
    const double start = now_;
    double duration = (nodes.serial_seconds + (nodes.shared_seconds + ours.shared_seconds) / machine.cpu_threads) / core_speed(machine);
    for (int round = 0; round < 8; ++round) { // a longer op meets more of the copies' traffic
        double traffic = bytes;
        for (const Card & card : cards_) {
            traffic += card.to_device.ram_bytes_between(start, start + duration);
        }
        duration = std::max(duration, std::min(traffic, 4 * bytes) / (ram_gbps * GIGA));
    }
    now_ += machine.wake_us * MICRO + duration;
    timeline_.add("cpu", graph->n_nodes ? graph->nodes[0]->name : "", start, now_, size_t(bytes));
}

double Emulator::now() {
    const auto lock = enter();
    return now_;
}

const char * Emulator::take_timeline() {
    const auto lock = enter();
    run_everything();
    return timeline_.take_json();
}

} // namespace lh::emulator
