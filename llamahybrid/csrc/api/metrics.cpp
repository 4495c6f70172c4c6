#include "api/metrics.hpp"

#include "llamahybrid.h"

#include <string>

const char * lh_cache_metrics(llama_context * ctx) {
    thread_local std::string text;
    text.clear();
    const auto add = [](const char * type, const std::string & part, const char * help, uint64_t value) {
        const std::string name = "llamacpp:moe_cache_" + part;
        text += "# HELP " + name + " " + help + "\n# TYPE " + name + " " + type + "\n" + name + " " + std::to_string(value) + "\n";
    };
    const lh_cache_totals totals = ctx ? lh_get_cache_totals(ctx) : lh_cache_totals{};
    add("counter", "hits_total", "Uses of an expert that was in the cache", totals.hits);
    add("counter", "misses_total", "Uses of an expert that was not in the cache", totals.misses);
    add("counter", "uploaded_bytes_total", "Bytes of experts uploaded to the cache", totals.uploaded_bytes);
    add("gauge", "slots", "Experts that the cache can hold", totals.slots);
    add("gauge", "bytes", "GPU memory of the cache", totals.device_bytes);
    add("counter", "disk_reads_total", "Experts that were needed and had to be read from disk", totals.disk_reads);
    add("counter", "disk_bytes_total", "Bytes of experts read from disk", totals.disk_bytes);
    add("gauge", "ram_bytes", "RAM for experts, if the rest are on disk", totals.ram_bytes);
    return text.c_str();
}
