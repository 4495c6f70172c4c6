// Presents the emulator to ggml as a GPU backend.
#include "base/environment.hpp"
#include "base/host_model.hpp"
#include "emulator/emulator.hpp"
#include "emulator/host_cpu.hpp"
#include "ggml-backend-impl.h"
#include "ggml-impl.h"

#include <cstring>

namespace lh::emulator {

namespace {

constexpr size_t ALIGNMENT = 128;
ggml_guid GUID = { 0x6c, 0x6c, 0x61, 0x6d, 0x61, 0x68, 0x79, 0x62, 0x72, 0x69, 0x64, 0x2d, 0x65, 0x6d, 0x75, 0x31 };

struct Device {
    Emulator & emulator;
    Card & card;
    std::string name, description;
    ggml_backend_buffer_type_t pinned_memory;
    ggml_backend_device handle{};
    ggml_backend_buffer_type memory{};
};

// One for each value that LLAMAHYBRID_EMULATE has had. Never freed: models may outlive its registration.
struct Registration {
    std::string spec;
    Emulator emulator;
    std::deque<Device> devices{};
    ggml_backend_reg handle{};
    ggml_backend_buffer_type pinned_memory{};
};

Device & device_of(ggml_backend_dev_t device) { return *static_cast<Device *>(device->context); }
Device & device_of(ggml_backend_buffer_t buffer) { return device_of(buffer->buft->device); }
Emulator & emulator_of(ggml_backend_t backend) { return device_of(backend->device).emulator; }
Stream & stream_of(ggml_backend_t backend) { return *static_cast<Stream *>(backend->context); }
std::shared_ptr<Mark> & mark_of(ggml_backend_event_t event) { return *static_cast<std::shared_ptr<Mark> *>(event->context); }
char * address(const ggml_tensor * tensor, size_t offset = 0) { return static_cast<char *>(tensor->data) + offset; }

bool lives_on(const ggml_tensor * tensor, ggml_backend_dev_t device) {
    return (tensor->view_src ? tensor->view_src : tensor)->buffer->buft == &device_of(device).memory;
}

Copy to_device(ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
    return { Direction::TO_DEVICE, address(tensor, offset), data, size, tensor->name };
}

Copy to_host(const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
    return { Direction::TO_HOST, data, address(tensor, offset), size, tensor->name };
}

ggml_backend_buffer_t allocate_on_device(ggml_backend_buffer_type_t buft, size_t size) {
    Device & device = device_of(buft->device);
    void * memory = device.emulator.allocate(device.card, size);
    if (!memory) {
        GGML_LOG_ERROR("%s: out of memory: %zu MiB wanted, %zu MiB free\n", device.name.c_str(), size >> 20, device.emulator.free_bytes(device.card) >> 20);
        return nullptr;
    }
    ggml_backend_buffer_i calls{};
    calls.free_buffer = [](ggml_backend_buffer_t b) { device_of(b).emulator.release(device_of(b).card, b->context, b->size); };
    calls.get_base = [](ggml_backend_buffer_t b) { return b->context; };
    calls.clear = [](ggml_backend_buffer_t b, uint8_t value) { std::memset(b->context, value, b->size); };
    calls.memset_tensor = [](ggml_backend_buffer_t, ggml_tensor * t, uint8_t value, size_t offset, size_t n) { std::memset(address(t, offset), value, n); };
    calls.set_tensor = [](ggml_backend_buffer_t b, ggml_tensor * t, const void * data, size_t offset, size_t n) {
        device_of(b).emulator.copy_now(device_of(b).card, to_device(t, data, offset, n));
    };
    calls.get_tensor = [](ggml_backend_buffer_t b, const ggml_tensor * t, void * data, size_t offset, size_t n) {
        device_of(b).emulator.copy_now(device_of(b).card, to_host(t, data, offset, n));
    };
    calls.cpy_tensor = [](ggml_backend_buffer_t b, const ggml_tensor * from, ggml_tensor * to) {
        if (!lives_on(from, b->buft->device)) {
            return false;
        }
        device_of(b).emulator.copy_now(device_of(b).card, { Direction::ON_DEVICE, to->data, from->data, ggml_nbytes(from), to->name });
        return true;
    };
    return ggml_backend_buffer_init(buft, calls, memory, size);
}

ggml_backend_buffer_t allocate_pinned(ggml_backend_buffer_type_t buft, size_t size) {
    Emulator & emulator = device_of(buft->device).emulator;
    if (emulator.machine.pinned == 0 || !emulator.can_pin(size)) { // CUDA falls back in the same silent way
        return ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    }
    void * memory = operator new(size, std::align_val_t(ALIGNMENT), std::nothrow);
    if (!memory) {
        return nullptr;
    }
    emulator.pin(memory, size);
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(memory, size);
    buffer->buft = buft;
    buffer->iface.free_buffer = [](ggml_backend_buffer_t b) {
        device_of(b).emulator.unpin(b->context);
        operator delete(b->context, std::align_val_t(ALIGNMENT));
    };
    return buffer;
}

bool copy_between_streams(ggml_backend_t source, ggml_backend_t target, const ggml_tensor * from, ggml_tensor * to) {
    if (!ggml_guid_matches(source->guid, &GUID) || !lives_on(from, source->device) || !lives_on(to, target->device)) {
        return false;
    }
    if (source->device != target->device) {
        return false; // as between two cards without peer access
    }
    Emulator & emulator = emulator_of(target);
    emulator.copy_async(stream_of(source), { Direction::ON_DEVICE, to->data, from->data, ggml_nbytes(to), to->name });
    if (source != target) {
        emulator.wait_in_stream(stream_of(target), emulator.record(stream_of(source)));
    }
    return true;
}

ggml_backend_t open_backend(ggml_backend_dev_t device, const char *) {
    ggml_backend_i calls{};
    calls.get_name = [](ggml_backend_t b) { return device_of(b->device).name.c_str(); };
    calls.free = [](ggml_backend_t b) {
        emulator_of(b).close_stream(&stream_of(b));
        delete b;
    };
    calls.set_tensor_async = [](ggml_backend_t b, ggml_tensor * t, const void * data, size_t offset, size_t n) {
        GGML_ASSERT(lives_on(t, b->device));
        emulator_of(b).copy_async(stream_of(b), to_device(t, data, offset, n));
    };
    calls.get_tensor_async = [](ggml_backend_t b, const ggml_tensor * t, void * data, size_t offset, size_t n) {
        GGML_ASSERT(lives_on(t, b->device));
        emulator_of(b).copy_async(stream_of(b), to_host(t, data, offset, n));
    };
    calls.cpy_tensor_async = copy_between_streams;
    calls.synchronize = [](ggml_backend_t b) { emulator_of(b).wait_for(stream_of(b)); };
    calls.graph_compute = [](ggml_backend_t b, ggml_cgraph * graph) {
        emulator_of(b).launch(stream_of(b), graph);
        return GGML_STATUS_SUCCESS;
    };
    calls.event_record = [](ggml_backend_t b, ggml_backend_event_t event) { mark_of(event) = emulator_of(b).record(stream_of(b)); };
    calls.event_wait = [](ggml_backend_t b, ggml_backend_event_t event) {
        if (mark_of(event)) {
            emulator_of(b).wait_in_stream(stream_of(b), mark_of(event));
        }
    };
    return new ggml_backend{ &GUID, calls, device, device_of(device).emulator.open_stream(device_of(device).card) };
}

ggml_backend_device_i device_calls(bool has_events) {
    ggml_backend_device_i calls{};
    calls.get_name = [](ggml_backend_dev_t d) { return device_of(d).name.c_str(); };
    calls.get_description = [](ggml_backend_dev_t d) { return device_of(d).description.c_str(); };
    calls.get_memory = [](ggml_backend_dev_t d, size_t * free, size_t * total) {
        *free = device_of(d).emulator.free_bytes(device_of(d).card);
        *total = size_t(device_of(d).emulator.machine.vram_mib * (1 << 20));
    };
    calls.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    calls.get_props = [](ggml_backend_dev_t d, ggml_backend_dev_props * props) {
        props->name = ggml_backend_dev_name(d);
        props->description = ggml_backend_dev_description(d);
        props->device_id = props->name; // by which a stand-in for NVML knows it
        props->type = ggml_backend_dev_type(d);
        ggml_backend_dev_memory(d, &props->memory_free, &props->memory_total);
        props->caps.async = props->caps.host_buffer = props->caps.mmap_support = true;
        props->caps.events = d->iface.event_new != nullptr;
    };
    calls.init_backend = open_backend;
    calls.get_buffer_type = [](ggml_backend_dev_t d) { return &device_of(d).memory; };
    calls.get_host_buffer_type = [](ggml_backend_dev_t d) { return device_of(d).pinned_memory; };
    calls.supports_op = [](ggml_backend_dev_t, const ggml_tensor * op) { return supports_op(op); };
    calls.supports_buft = [](ggml_backend_dev_t d, ggml_backend_buffer_type_t buft) { return buft == &device_of(d).memory; };
    calls.offload_op = [](ggml_backend_dev_t, const ggml_tensor * op) { return wants_offload(op); };
    if (has_events) {
        calls.event_new = [](ggml_backend_dev_t d) { return new ggml_backend_event{ d, new std::shared_ptr<Mark> }; };
        calls.event_free = [](ggml_backend_dev_t, ggml_backend_event_t event) {
            delete &mark_of(event);
            delete event;
        };
        calls.event_synchronize = [](ggml_backend_dev_t d, ggml_backend_event_t event) {
            if (mark_of(event)) {
                device_of(d).emulator.wait_for(*mark_of(event));
            }
        };
    }
    return calls;
}

Registration & registration_of(ggml_backend_reg_t reg) { return *static_cast<Registration *>(reg->context); }

void * find_hook(ggml_backend_reg_t, const char * name) {
    const GetHostModel get = [](ggml_backend_reg_t reg) -> HostModel * { return &registration_of(reg).emulator; };
    return std::strcmp(name, GET_HOST_MODEL) == 0 ? reinterpret_cast<void *>(get) : nullptr;
}

Registration * new_registration(const std::string & spec) {
    auto * made = new Registration{ spec, Emulator(parse_machine(spec)) };
    made->handle = { GGML_BACKEND_API_VERSION, {}, made };
    made->handle.iface.get_name = [](ggml_backend_reg_t) { return "Emulated"; };
    made->handle.iface.get_device_count = [](ggml_backend_reg_t reg) { return registration_of(reg).devices.size(); };
    made->handle.iface.get_device = [](ggml_backend_reg_t reg, size_t index) { return &registration_of(reg).devices.at(index).handle; };
    made->handle.iface.get_proc_address = find_hook;

    const Machine & machine = made->emulator.machine;
    for (int index = 0; index < int(machine.devices); ++index) {
        Device & device = made->devices.emplace_back(Device{ made->emulator, made->emulator.card(index), "Emulated" + std::to_string(index),
                                                             "emulated " + machine.name + ", modelled speeds", &made->pinned_memory });
        device.handle = { device_calls(machine.events > 0), &made->handle, &device };
        device.memory.device = &device.handle;
        device.memory.iface.get_name = [](ggml_backend_buffer_type_t buft) { return ggml_backend_dev_name(buft->device); };
        device.memory.iface.alloc_buffer = allocate_on_device;
        device.memory.iface.get_alignment = [](ggml_backend_buffer_type_t) { return ALIGNMENT; };
        device.memory.iface.get_alloc_size = [](ggml_backend_buffer_type_t, const ggml_tensor * tensor) { return allocation_size(tensor); };
    }
    made->pinned_memory = { ggml_backend_cpu_buffer_type()->iface, &made->devices.front().handle, nullptr };
    made->pinned_memory.iface.get_name = [](ggml_backend_buffer_type_t) { return "Emulated_Host"; };
    made->pinned_memory.iface.alloc_buffer = allocate_pinned;
    watch_cpu_backends(made->emulator);
    return made;
}

ggml_backend_reg_t registration_for_environment() {
    static Registration * current = nullptr;
    const std::string spec = environment::emulated_machine();
    try {
        if (!spec.empty() && (!current || current->spec != spec)) {
            current = new_registration(spec);
        }
        return spec.empty() ? nullptr : &current->handle;
    } catch (const std::exception & error) {
        GGML_LOG_ERROR("LLAMAHYBRID_EMULATE: %s\n", error.what());
        return nullptr;
    }
}

} // namespace

} // namespace lh::emulator

GGML_BACKEND_DL_IMPL(lh::emulator::registration_for_environment)
