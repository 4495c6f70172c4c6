#include "prefill/pass.hpp"

#include "graph/split_graph.hpp"
#include "llama-graph.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace lh {

namespace {

constexpr double PACKED_SHARE = 0.85;       // of a pool, that regions of any sizes can fill
constexpr double LEAST_CARRIED_SHARE = 0.2; // of a pool, even if the experts in transit must then make do with less

ggml_backend_event_ptr new_event(ggml_backend_t backend) {
    ggml_backend_dev_props props;
    ggml_backend_dev_get_props(ggml_backend_get_device(backend), &props);
    return ggml_backend_event_ptr(props.caps.async && props.caps.events ? ggml_backend_event_new(ggml_backend_get_device(backend)) : nullptr);
}

} // namespace

size_t bytes_of(const std::map<int, Region> & chunks) {
    size_t bytes = 0;
    for (const auto & each : chunks) {
        bytes += each.second.size;
    }
    return bytes;
}

std::map<int, int> PassContext::gpus() const {
    std::map<int, int> found;
    for (int gpu = 0; cache && gpu < int(cache->layout().gpus.size()); ++gpu) {
        for (int backend = 0; cache->store(gpu) && backend < ggml_backend_sched_get_n_backends(sched); ++backend) {
            if (ggml_backend_sched_get_backend(sched, backend) == cache->store(gpu)->backend()) {
                found[backend] = gpu;
            }
        }
    }
    return found;
}

// Most of it is the attention's masks, which grow with the context. But so does the GPU's work for a token, behind which the uploads hide.
size_t PassContext::most_host_bytes() const {
    return size_t(experts.ram_cache() ? 256 : 768) << 20;
}

Room PassContext::room_on(int backend) const {
    const std::map<int, int> of_backend = gpus();
    if (!of_backend.count(backend)) {
        return { double(most_host_bytes()), double(most_host_bytes()) };
    }
    const int gpu = of_backend.at(backend);
    const double pool = double(Loan(*cache, gpu).most_bytes());
    return { pool * PACKED_SHARE - double(Transit(*cache, gpu).bytes_for(cache->layout().n_expert)), pool * LEAST_CARRIED_SHARE };
}

Pass::Pass(const PassContext & context) : context_(context), gpus_(context.gpus()) {
    for (const auto & [backend, gpu] : gpus_) {
        loans_.try_emplace(gpu, *context.cache, gpu);
        transits_.try_emplace(gpu, *context.cache, gpu);
    }
}

Pass::~Pass() {
    if (!has_begun_) {
        return;
    }
    for (auto & [gpu, loan] : loans_) {
        context_.cache->store(gpu)->uploader().wait();
    }
    ggml_backend_sched_synchronize(context_.sched);
    for (auto & [gpu, loan] : loans_) {
        loan.give_back();
    }
    context_.experts.end_pass();
}

size_t Pass::lent_bytes() const {
    size_t bytes = 0;
    for (const auto & each : loans_) {
        bytes += each.second.bytes();
    }
    return bytes;
}

bool Pass::has_room_for(const llama_ubatch & ubatch) const {
    const auto fits = [&](const std::pair<const int, size_t> & carried) {
        const size_t scratch = gpus_.count(carried.first) ? bytes_of(scratch_.at(carried.first)) : 0;
        return context_.room_on(carried.first).holds(double(scratch), double(carried.second) / n_tokens_ * (n_tokens_ + ubatch.n_tokens));
    };
    return ubatches_.size() < MOST_UBATCHES && std::all_of(carried_bytes_.begin(), carried_bytes_.end(), fits);
}

void Pass::find_in_ram(Region & region) {
    region.buffer = host_buffers_.emplace_back(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), region.size)).get();
    if (!region.buffer) {
        throw std::runtime_error("out of host memory for a prompt; make n_batch smaller");
    }
    ggml_backend_buffer_set_usage(region.buffer, GGML_BACKEND_BUFFER_USAGE_COMPUTE);
    region.base = static_cast<char *>(ggml_backend_buffer_get_base(region.buffer));
}

void Pass::add(const llama_ubatch & tokens, const llama_memory_context_i & memory, const std::map<int, std::set<int>> & wanted) {
    const llm_graph_params params = context_.graph_params(tokens, &memory);
    Ubatch & ubatch = ubatches_.emplace_back();
    ubatch.tokens = tokens;
    ubatch.graph = std::make_unique<PassGraph>(params, context_.max_nodes, context_.experts, transits_, scratch_, /* dry_run */ false);
    if (!ubatch.graph->is_regular() || int(ubatch.graph->cuts().size()) + 1 != n_segments()) {
        throw std::runtime_error("this model's graph changes with the batch, so it cannot run layer by layer; make n_batch equal to n_ubatch");
    }
    n_tokens_ += int(tokens.n_tokens);
    n_outputs_ += int(params.n_outputs);

    Placement & placement = ubatch.graph->placement();
    for (auto & [backend, region] : placement.carried()) {
        carried_bytes_[backend] += region.size;
        if (!gpus_.count(backend)) {
            find_in_ram(region);
        }
    }
    placement.bind();
    ubatch.graph->result().set_inputs(&ubatch.tokens);

    std::map<int, int> ends; // by sequence
    for (uint32_t i = 0; i < tokens.n_tokens; ++i) {
        ends[tokens.seq_id[i][0]] = tokens.pos[i] + 1;
    }
    for (const auto & [sequence, end] : ends) {
        if (wanted.count(sequence) && wanted.at(sequence).count(end)) {
            ubatch.checkpoints.push_back({ sequence, end, StateCopy(placement), nullptr });
            context_.write_checkpoint(ubatch.checkpoints.back().copy, sequence);
        }
    }
}

// If the pool cannot hold two layers beside the buffers, the CPU computes more of the experts.
void Pass::borrow(int backend, int gpu) {
    std::vector<Region *> buffers;
    for (auto & chunk : scratch_[backend]) {
        buffers.push_back(&chunk.second);
    }
    for (Ubatch & ubatch : ubatches_) {
        buffers.push_back(&ubatch.graph->placement().carried()[backend]);
    }
    const int n_expert = context_.cache->layout().n_expert;
    const double share = share_on_gpu(double(n_tokens_) * context_.cache->layout().n_used / n_expert, context_.cache->rates());
    for (int capacity = int(std::ceil(n_expert * share)); capacity >= 0; capacity -= (n_expert + 15) / 16) {
        std::vector<Region *> regions = transits_.at(gpu).regions_for(capacity);
        regions.insert(regions.end(), buffers.begin(), buffers.end());
        if (loans_.at(gpu).take(regions)) {
            transits_.at(gpu).bind();
            return;
        }
    }
    throw std::runtime_error("the expert cache is too small to lend a prompt its buffers; make n_batch equal to n_ubatch");
}

// Returns the size. Null only measures.
size_t Pass::share_out_pinned(char * memory) {
    size_t size = 0, inputs_size = 0;
    const auto take = [&](size_t bytes) {
        char * start = memory ? memory + size : nullptr;
        size += GGML_PAD(bytes, 64);
        return start;
    };
    for (Ubatch & ubatch : ubatches_) {
        size_t ids_size = 0, misses_size = 0;
        for (const Cut & cut : ubatch.graph->cuts()) {
            if (cut.gpu >= 0) {
                ids_size = std::max(ids_size, ggml_nbytes(cut.ids));
                misses_size = std::max(misses_size, ggml_nbytes(cut.misses));
                inputs_size = std::max(inputs_size, ggml_nbytes(cut.input));
            }
        }
        for (int32_t ** ids : { &ubatch.data.ids, &ubatch.data.slots, &ubatch.data.miss_rows }) {
            *ids = reinterpret_cast<int32_t *>(take(ids_size));
        }
        ubatch.data.misses = reinterpret_cast<float *>(take(misses_size));
        for (Checkpoint & checkpoint : ubatch.checkpoints) {
            checkpoint.staging = take(checkpoint.copy.staging_bytes());
        }
    }
    inputs_ = take(inputs_size);
    return size;
}

void Pass::start() {
    ggml_backend_sched_t sched = context_.sched;
    if (const size_t size = share_out_pinned(nullptr) + 1; !context_.pinned || ggml_backend_buffer_get_size(context_.pinned.get()) < size) {
        context_.pinned.reset();
        context_.pinned = allocate_pinned(ggml_backend_get_device(ggml_backend_sched_get_backend(sched, 0)), size);
    }
    share_out_pinned(static_cast<char *>(ggml_backend_buffer_get_base(context_.pinned.get())));

    ggml_backend_sched_synchronize(sched);
    context_.experts.begin_pass(n_tokens_, n_outputs_);
    has_begun_ = true;
    for (auto & [backend, chunks] : scratch_) {
        ggml_backend_buffer_t idle = gpus_.empty() && backend + 1 == ggml_backend_sched_get_n_backends(sched) ? lh_sched_cpu_buffer(sched) : nullptr;
        if (gpus_.count(backend)) {
            borrow(backend, gpus_.at(backend));
        } else if (idle && chunks.size() == 1 && bytes_of(chunks) <= ggml_backend_buffer_get_size(idle)) {
            chunks.begin()->second = { bytes_of(chunks), idle, static_cast<char *>(ggml_backend_buffer_get_base(idle)) };
        } else {
            for (auto & chunk : chunks) {
                find_in_ram(chunk.second);
            }
        }
    }
    ggml_backend_sched_synchronize(sched); // the experts that the cache keeps have left the lent slots
    for (Ubatch & ubatch : ubatches_) {
        ubatch.graph->placement().bind();
        for (const auto & [backend, gpu] : gpus_) {
            ubatch.delivered[gpu] = new_event(context_.cache->store(gpu)->backend());
            ubatch.done[gpu] = new_event(context_.cache->store(gpu)->backend());
        }
    }
    open(0);
}

// The GPU always has the next step queued while the host waits for a step's end, and does the CPU's part that follows from it.
void Pass::step() {
    const int count = n_ubatches();
    const auto collect_before = [&](int end) {
        for (; n_collected_ < end; ++n_collected_) {
            collect(n_collected_ / count, n_collected_ % count);
        }
    };
    collect_before(n_launched_ - count + 1);
    launch(n_launched_ / count, n_launched_ % count);
    collect_before(n_launched_++);
}

void Pass::launch(int segment, int index) {
    Ubatch & ubatch = ubatches_[index];
    if (const Cut * cut = segment > 0 ? &ubatch.graph->cuts()[segment - 1] : nullptr; cut && cut->gpu >= 0) {
        DeviceStore & store = *context_.cache->store(cut->gpu);
        if (ggml_backend_event_t delivered = ubatch.delivered.at(cut->gpu).get()) {
            store.uploader().send_until(delivered);
            ggml_backend_event_wait(store.backend(), delivered);
        }
        transits_.at(cut->gpu).copy_from_cache(cut->layer, ubatch.copies);
        if (index + 1 == n_ubatches()) {
            transits_.at(cut->gpu).keep_best(cut->layer);
        }
    }
    if (const ggml_status status = ubatch.graph->run(segment); status != GGML_STATUS_SUCCESS) {
        throw Stopped{ status };
    }
    for (Checkpoint & checkpoint : ubatch.checkpoints) {
        checkpoint.copy.start(segment, checkpoint.staging, [&](const ggml_tensor * state) -> ggml_backend_t {
            for (const auto & [backend, gpu] : gpus_) {
                if (const Gpu & its = context_.cache->layout().gpus[gpu]; its.buft == ggml_backend_buffer_get_type(state->buffer)) {
                    return its.backend;
                }
            }
            return nullptr;
        });
    }
    for (const auto & [gpu, done] : ubatch.done) {
        if (done) {
            ggml_backend_event_record(done.get(), context_.cache->store(gpu)->backend());
        }
    }
}

void Pass::collect(int segment, int index) {
    Ubatch & ubatch = ubatches_[index];
    for (const auto & [gpu, done] : ubatch.done) {
        done ? ggml_backend_event_synchronize(done.get()) : ggml_backend_synchronize(context_.cache->store(gpu)->backend());
    }
    if (segment + 1 < n_segments()) {
        deliver(segment, index);
        if (index + 1 == n_ubatches()) {
            open(segment + 1);
        }
    }
    for (Checkpoint & checkpoint : ubatch.checkpoints) {
        checkpoint.copy.finish(segment, checkpoint.staging);
    }
}

// All that the ubatch's next segment needs of the host goes through the uploads' stream.
void Pass::deliver(int cut_index, int index) {
    Ubatch & ubatch = ubatches_[index];
    const Cut & cut = ubatch.graph->cuts()[cut_index];
    if (cut.gpu < 0) {
        return;
    }
    Transit::Turn turn = { index, n_ubatches(), int(cut.ids->ne[1]), 0, 0 };
    for (int other = 0; other < n_ubatches(); ++other) { // the last layer may see only the tokens that want logits
        const int n_tokens = int(ubatches_[other].graph->cuts()[cut_index].ids->ne[1]);
        turn.n_before += other < index ? n_tokens : 0;
        turn.n_in_pass += n_tokens;
    }
    Transit & transit = transits_.at(cut.gpu);
    ggml_backend_tensor_get(cut.ids, ubatch.data.ids, 0, ggml_nbytes(cut.ids));
    ubatch.copies = transit.route(cut.layer, ubatch.data.ids, int(cut.ids->ne[0]), turn);

    ggml_backend_t cpu = ggml_backend_sched_get_backend(context_.sched, ggml_backend_sched_get_n_backends(context_.sched) - 1);
    const int n_with_misses = compute_misses(cut, transit, ubatch.data, inputs_, context_.experts.miss_op(), cpu);
    const auto upload = [](ggml_tensor * to, const void * data, size_t size) { return Upload{ to, 0, static_cast<const char *>(data), size, /* pinned */ true }; };
    context_.cache->store(cut.gpu)->uploader().append({ upload(cut.slots, ubatch.data.slots, ggml_nbytes(cut.slots)),
                                                        upload(cut.miss_rows, ubatch.data.miss_rows, ggml_nbytes(cut.miss_rows)),
                                                        upload(cut.misses, ubatch.data.misses, (1 + n_with_misses) * cut.misses->nb[1]) },
                                                      ubatch.delivered.at(cut.gpu).get());
}

void Pass::open(int cut_index) {
    const std::vector<Cut> & cuts = ubatches_[0].graph->cuts();
    if (cut_index < int(cuts.size()) && cuts[cut_index].gpu >= 0) {
        transits_.at(cuts[cut_index].gpu).open(cuts[cut_index].layer, int(cuts[cut_index].ids->ne[1]));
    }
}

llm_graph_result & Pass::outputs_of(int index) {
    ubatches_[index].graph->name_output_backends(context_.sched);
    return ubatches_[index].graph->result();
}

void Pass::finish(InnerCheckpoints & checkpoints) {
    collect(n_segments() - 1, n_ubatches() - 1);
    for (Ubatch & ubatch : ubatches_) {
        for (Checkpoint & checkpoint : ubatch.checkpoints) {
            checkpoints.taken[checkpoint.sequence][checkpoint.position] = checkpoint.copy.take();
        }
    }
}

} // namespace lh
