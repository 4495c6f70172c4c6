// Streams, events and graphs. Nothing runs until somebody waits for it, so a missing wait gives a wrong result.
#include "runtime.hpp"

#include <deque>
#include <memory>
#include <utility>
#include <vector>

struct CUgraph_st {
    std::vector<std::function<void()>> work;
    std::vector<std::string> descriptions;
};

struct CUgraphExec_st {
    std::shared_ptr<const CUgraph_st> graph;
};

struct CUstream_st {
    std::deque<std::function<void()>> queue;
    uint64_t n_queued = 0, n_done = 0;
    CUgraph_st * capture = nullptr;
};

struct CUevent_st {
    CUstream_st * stream = nullptr;
    uint64_t position = 0;
};

namespace cuda_on_cpu {

namespace {

constexpr size_t LONGEST_QUEUE = 20000;

// The first is the default stream. They are never freed, as ggml's own globals may use them at exit.
auto & streams = *new std::deque<CUstream_st>(1);

CUstream_st & resolve(cudaStream_t stream) {
    return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread ? streams.front() : *stream;
}

void run_until(CUstream_st & stream, uint64_t position) {
    const DeviceAccess access;
    while (!stream.queue.empty() && stream.n_done < position) {
        const std::function<void()> work = std::move(stream.queue.front());
        stream.queue.pop_front();
        work();
        ++stream.n_done;
    }
}

} // namespace

std::unique_lock<std::recursive_mutex> lock_device() {
    static auto & mutex = *new std::recursive_mutex;
    return std::unique_lock(mutex);
}

void enqueue(cudaStream_t handle, const std::string & description, std::function<void()> work) {
    CUstream_st & stream = resolve(handle);
    if (stream.capture) {
        stream.capture->work.push_back(std::move(work));
        stream.capture->descriptions.push_back(description);
        return;
    }
    trace(description);
    stream.queue.push_back(std::move(work));
    ++stream.n_queued;
    if (has_option("eager") || stream.queue.size() > LONGEST_QUEUE) {
        finish(&stream);
    }
}

void enqueue_kernel(cudaStream_t stream, const std::string & description, std::function<void()> work) {
    enqueue(stream, "kernel " + description, has_option("dry") ? [] {} : std::move(work));
}

bool is_capturing(cudaStream_t stream) {
    return resolve(stream).capture;
}

void finish(cudaStream_t stream) {
    run_until(resolve(stream), resolve(stream).n_queued);
}

void finish_all() {
    for (CUstream_st & stream : streams) {
        finish(&stream);
    }
}

} // namespace cuda_on_cpu

using namespace cuda_on_cpu;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t * stream, unsigned) {
    const auto lock = lock_device();
    *stream = &streams.emplace_back();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    const auto lock = lock_device();
    require(!is_capturing(stream), "the host waits for a stream that is being captured");
    trace("sync");
    finish(stream);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    const auto lock = lock_device();
    finish_all();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t * event, unsigned) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    const auto lock = lock_device();
    require(!is_capturing(stream), "an event in a graph has no stand-in");
    *event = { &resolve(stream), resolve(stream).n_queued };
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    const auto lock = lock_device();
    if (event->stream && !has_option("drop-event-waits")) {
        trace("sync event");
        run_until(*event->stream, event->position);
    }
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    const auto lock = lock_device();
    if (event->stream) {
        enqueue(stream, "wait", [recorded = *event] { run_until(*recorded.stream, recorded.position); });
    }
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    const auto lock = lock_device();
    require(!is_capturing(stream), "a capture starts within another");
    trace("capture");
    resolve(stream).capture = new CUgraph_st;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t * graph) {
    const auto lock = lock_device();
    require(is_capturing(stream), "a capture ends that never started");
    *graph = std::exchange(resolve(stream).capture, nullptr);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus * status) {
    const auto lock = lock_device();
    *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t * instance, cudaGraph_t graph, unsigned long long) {
    *instance = new CUgraphExec_st{ std::make_shared<CUgraph_st>(*graph) };
    return cudaSuccess;
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t instance, cudaGraph_t graph, cudaGraphExecUpdateResultInfo *) {
    if (instance->graph->work.size() != graph->work.size()) {
        return cudaErrorGraphExecUpdateFailure;
    }
    instance->graph = std::make_shared<CUgraph_st>(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
    const auto lock = lock_device();
    std::string description = "graph";
    for (const std::string & line : instance->graph->descriptions) {
        description += "\n" + line;
    }
    enqueue(stream, description, [graph = instance->graph] {
        for (const auto & work : graph->work) {
            work();
        }
    });
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
    delete instance;
    return cudaSuccess;
}
