#include "prefill/placement.hpp"

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "ggml-impl.h"
#include "graph/split_graph.hpp"
#include "graph/views.hpp"

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <unordered_set>

namespace lh {

namespace {

// A backend may fuse a run of nodes, and write its result while it still reads the first one's input.
constexpr int LONGEST_FUSION = 32;
constexpr size_t LEAST_ALIGNMENT = 256;
char * const NOWHERE = reinterpret_cast<char *>(uintptr_t(1) << 20); // an address that is never read

bool is_view(const ggml_tensor * node) {
    return node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

ggml_backend_buffer_type_t buft_of(ggml_backend_sched_t sched, int backend) {
    return ggml_backend_sched_get_buffer_type(sched, ggml_backend_sched_get_backend(sched, backend));
}

size_t padded(ggml_backend_buffer_type_t buft, size_t size) {
    return GGML_PAD(std::max<size_t>(size, 1), std::max(LEAST_ALIGNMENT, ggml_backend_buft_get_alignment(buft)));
}

// A buffer type that allocates nothing, so that ggml's own allocator plans the scratch.
struct Planned {
    ggml_backend_buffer_type type;
    ggml_backend_buffer_type_t real;
    std::map<int, Region> * chunks;
    size_t chunk_size;
    int n_chunks;

    static Planned & of(ggml_backend_buffer_type_t buft) { return *static_cast<Planned *>(buft->context); }

    Region & chunk(int index, size_t size) const {
        Region & region = (*chunks)[index];
        region.size = std::max(region.size, padded(real, size));
        return region;
    }

    void describe() {
        type = { {}, real->device, this };
        type.iface.get_name = [](ggml_backend_buffer_type_t buft) { return ggml_backend_buft_name(of(buft).real); };
        type.iface.get_alignment = [](ggml_backend_buffer_type_t buft) { return ggml_backend_buft_get_alignment(of(buft).real); };
        type.iface.get_max_size = [](ggml_backend_buffer_type_t buft) { return of(buft).chunk_size; };
        type.iface.get_alloc_size = [](ggml_backend_buffer_type_t buft, const ggml_tensor * tensor) { return ggml_backend_buft_get_alloc_size(of(buft).real, tensor); };
        type.iface.alloc_buffer = [](ggml_backend_buffer_type_t buft, size_t size) {
            ggml_backend_buffer_i calls{};
            calls.get_base = [](ggml_backend_buffer_t) -> void * { return NOWHERE; };
            return ggml_backend_buffer_init(buft, calls, &of(buft).chunk(of(buft).n_chunks++, size), size);
        };
    }
};

} // namespace

bool computes_in_host_memory(ggml_backend_sched_t sched, int backend) {
    return ggml_backend_buft_is_host(buft_of(sched, backend));
}

Placement::Placement(ggml_backend_sched_t sched, std::vector<int> starts, const std::vector<Exchanged> & exchanged, Scratch & scratch, bool dry_run) :
    starts_(std::move(starts)) {
    find_lives(sched, exchanged);
    place_carried(sched);
    place_scratch(sched, scratch, dry_run);
    for (ggml_tensor * tensor : tensors_) {
        if (const auto found = unbound_.find(base_of(tensor)); found != unbound_.end()) {
            tensor->buffer = nullptr;
            tensor->data = nullptr;
            if (tensor->view_src) {
                found->second.views.push_back(tensor);
            }
        }
    }
}

int Placement::segment_of(int node) const {
    return int(std::upper_bound(starts_.begin(), starts_.end(), node) - starts_.begin()) - 1;
}

void Placement::use(ggml_tensor * tensor, int node) {
    const ggml_tensor * base = base_of(tensor);
    Life & life = (base->buffer ? states_ : lives_).try_emplace(base, Life{ node, node }).first->second;
    life.first = std::min(life.first, node);
    life.last = std::max(life.last, node);
}

void Placement::find_lives(ggml_backend_sched_t sched, const std::vector<Exchanged> & exchanged) {
    const lh_split_graph split = lh_sched_graph(sched);
    const ggml_cgraph & graph = *split.graph;
    std::unordered_set<ggml_tensor *> seen;
    const auto meet = [&](ggml_tensor * tensor, int backend) {
        if (seen.insert(tensor).second) {
            tensors_.push_back(tensor);
        }
        if (tensor->flags & GGML_TENSOR_FLAG_INPUT) {
            use(tensor, 0);
        }
        if (tensor->flags & GGML_TENSOR_FLAG_OUTPUT) {
            use(tensor, graph.n_nodes - 1);
        }
        if (const auto found = lives_.find(tensor); found != lives_.end()) {
            found->second.backend = backend;
        }
    };
    for (int i = 0; i < graph.n_nodes; ++i) {
        ggml_tensor * node = graph.nodes[i];
        if (!is_view(node)) {
            use(node, i);
            for (ggml_tensor * src : node->src) {
                if (src) {
                    use(src, i);
                }
            }
            if (node->op != GGML_OP_NONE && node->view_src && node->view_src->buffer) {
                states_.at(node->view_src).is_written = true;
            }
        }
    }
    for (const Exchanged & each : exchanged) {
        use(each.tensor, starts_[each.segment] - 1);
        use(each.tensor, starts_[each.segment]);
    }
    for (int i = 0; i < graph.n_leafs; ++i) {
        meet(graph.leafs[i], split.leaf_backends[i]);
    }
    for (int i = 0; i < graph.n_nodes; ++i) {
        meet(graph.nodes[i], split.node_backends[i]);
    }
}

bool Placement::is_carried(const ggml_tensor * tensor) const {
    const auto found = lives_.find(tensor);
    return found != lives_.end() && ((tensor->flags & GGML_TENSOR_FLAG_INPUT) || segment_of(found->second.first) != segment_of(found->second.last));
}

size_t Placement::mask_bytes(int backend, int64_t n_cells) const {
    size_t bytes = 0;
    for (const ggml_tensor * tensor : tensors_) {
        bytes += tensor->ne[0] == n_cells && is_carried(tensor) && lives_.at(tensor).backend == backend ? ggml_nbytes(tensor) : 0;
    }
    return bytes;
}

// Each takes the first gap that is free for all its life, so that a layer's residual takes the place of an earlier one's.
void Placement::place_carried(ggml_backend_sched_t sched) {
    std::vector<ggml_tensor *> carried;
    std::copy_if(tensors_.begin(), tensors_.end(), std::back_inserter(carried), [&](const ggml_tensor * tensor) { return is_carried(tensor); });
    std::stable_sort(carried.begin(), carried.end(), [&](const ggml_tensor * a, const ggml_tensor * b) { return lives_.at(a).first < lives_.at(b).first; });

    struct Taken {
        size_t size;
        int until;
    };
    std::map<int, std::map<size_t, Taken>> taken; // by backend and offset
    for (ggml_tensor * tensor : carried) {
        const Life & life = lives_.at(tensor);
        const ggml_backend_buffer_type_t buft = buft_of(sched, life.backend);
        const size_t size = padded(buft, ggml_backend_buft_get_alloc_size(buft, tensor));
        std::map<size_t, Taken> & others = taken[life.backend];
        size_t offset = 0;
        for (auto other = others.begin(); other != others.end() && other->first < offset + size;) {
            if (other->second.until < life.first) {
                other = others.erase(other);
            } else {
                offset = other->first + other->second.size;
                ++other;
            }
        }
        others[offset] = { size, life.last + LONGEST_FUSION };
        Region & region = carried_[life.backend];
        region.size = std::max(region.size, offset + size);
        unbound_[tensor] = { &region, offset, {} };
        tensor->data = NOWHERE; // so that ggml's allocator leaves it alone
        has_inputs_on_a_gpu_ |= (tensor->flags & GGML_TENSOR_FLAG_INPUT) && !ggml_backend_buft_is_host(buft);
    }
}

void Placement::place_scratch(ggml_backend_sched_t sched, Scratch & scratch, bool dry_run) {
    std::vector<Planned> planned(ggml_backend_sched_get_n_backends(sched));
    std::vector<ggml_backend_buffer_type_t> bufts;
    for (int backend = 0; backend < int(planned.size()); ++backend) {
        planned[backend] = { {}, buft_of(sched, backend), &scratch[backend], computes_in_host_memory(sched, backend) ? SIZE_MAX : 1, 0 };
        planned[backend].describe();
        bufts.push_back(&planned[backend].type);
    }
    for (const auto & [tensor, life] : lives_) {
        if (Planned & its = planned.at(life.backend); !tensor->data) {
            its.chunk_size = std::max(its.chunk_size, padded(its.real, ggml_backend_buft_get_alloc_size(its.real, tensor)));
        }
    }
    const lh_split_graph split = lh_sched_graph(sched);
    const ggml_gallocr_ptr allocator(ggml_gallocr_new_n(bufts.data(), int(bufts.size())));
    if (!ggml_gallocr_reserve_n(allocator.get(), split.graph, split.node_backends, split.leaf_backends) ||
        (!dry_run && !ggml_gallocr_alloc_graph(allocator.get(), split.graph))) {
        throw std::runtime_error("cannot plan the memory of a pass");
    }
    for (ggml_tensor * tensor : tensors_) {
        if (!tensor->view_src && tensor->buffer && std::count(bufts.begin(), bufts.end(), tensor->buffer->buft)) {
            Region * chunk = static_cast<Region *>(tensor->buffer->context); // null for a buffer of no size
            unbound_[tensor] = chunk ? Home{ chunk, size_t(static_cast<char *>(tensor->data) - NOWHERE), {} } : Home{ &Planned::of(tensor->buffer->buft).chunk(0, 0), 0, {} };
        }
    }
}

void Placement::bind() {
    for (auto each = unbound_.begin(); each != unbound_.end();) {
        const Home & home = each->second;
        if (!home.region->buffer) {
            ++each;
            continue;
        }
        bool is_bound = ggml_backend_tensor_alloc(home.region->buffer, each->first, home.region->base + home.offset) == GGML_STATUS_SUCCESS;
        for (ggml_tensor * view : home.views) {
            is_bound &= ggml_backend_view_init(view) == GGML_STATUS_SUCCESS;
        }
        if (!is_bound) {
            throw std::runtime_error(std::string("cannot place ") + each->first->name + " for a pass");
        }
        each = unbound_.erase(each);
    }
}

int Placement::last_segment_using(const ggml_tensor * state) const {
    const auto found = states_.find(base_of(state));
    return found == states_.end() ? 0 : segment_of(found->second.last);
}

bool Placement::changes_across_segments(const ggml_tensor * except) const {
    return std::any_of(states_.begin(), states_.end(), [&](const auto & each) {
        return each.first != except && each.second.is_written && segment_of(each.second.first) != segment_of(each.second.last);
    });
}

} // namespace lh
