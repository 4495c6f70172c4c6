#include "server/slot_file.hpp"

#include "chat/fields.hpp"
#include "ggml-cpp.h"
#include "base/private_file.hpp"

#include <fstream>

namespace lh {
namespace {

namespace fs = std::filesystem;

// The file ends with its origin as JSON, that text's size in eight digits, and this mark.
const std::string MARK = "LHORIGIN";
constexpr size_t SIZE_DIGITS = 8;

std::string read_at(std::ifstream & file, size_t offset, size_t size) {
    std::string bytes(size, '\0');
    file.clear();
    file.seekg(std::streamoff(offset)).read(bytes.data(), std::streamsize(size));
    return bytes.erase(size_t(file.gcount()));
}

// FNV-1a over a sample from the middle of each tensor, so neither the file's name nor its metadata count.
void add_samples(const std::string & path, uint64_t & hash, int & n_shards) {
    const gguf_context_ptr gguf(gguf_init_from_file(path.c_str(), { true, nullptr }));
    if (!gguf) {
        throw std::runtime_error("cannot read " + path);
    }
    const int64_t count = gguf_find_key(gguf.get(), "split.count");
    n_shards = count < 0 ? 1 : gguf_get_val_u16(gguf.get(), count);
    std::ifstream file(fs::u8path(path), std::ios::binary);
    for (int64_t tensor = 0; tensor < gguf_get_n_tensors(gguf.get()); ++tensor) {
        const size_t half = gguf_get_tensor_size(gguf.get(), tensor) / 2;
        const size_t middle = gguf_get_data_offset(gguf.get()) + gguf_get_tensor_offset(gguf.get(), tensor) + half;
        for (const unsigned char byte : read_at(file, middle, std::min<size_t>(half, 1024))) {
            hash = (hash ^ byte) * 0x100000001b3;
        }
    }
}

std::string fingerprint(const std::string & path) {
    uint64_t hash = 0xcbf29ce484222325;
    int n_shards = 1;
    add_samples(path, hash, n_shards);
    std::vector<char> prefix(path.size() + 1), shard_path(path.size() + 1);
    const bool is_split = n_shards > 1 && llama_split_prefix(prefix.data(), prefix.size(), path.c_str(), 0, n_shards);
    for (int shard = 1; is_split && shard < n_shards; ++shard) {
        llama_split_path(shard_path.data(), shard_path.size(), prefix.data(), shard, n_shards);
        add_samples(shard_path.data(), hash, n_shards);
    }
    return std::to_string(hash);
}

// Each key is how an error names it.
Json what_shapes_a_state(const common_params & params) {
    Json vectors = Json::array();
    for (const common_control_vector_load_info & vector : params.control_vectors) {
        vectors.push_back(Json::array({ fingerprint(vector.fname), vector.strength, params.control_vector_layer_start, params.control_vector_layer_end }));
    }
    return {
        { "weights", fingerprint(params.model.path) },
        { "RoPE settings", Json::array({ params.rope_scaling_type, params.rope_freq_base, params.rope_freq_scale }) },
        { "YaRN settings", Json::array({ params.yarn_ext_factor, params.yarn_attn_factor, params.yarn_beta_fast, params.yarn_beta_slow, params.yarn_orig_ctx }) },
        { "control vectors", vectors },
    };
}

// Null for a file that records none, such as llama.cpp's own.
Json recorded_origin(const std::string & path) {
    std::ifstream file(fs::u8path(path), std::ios::binary | std::ios::ate);
    const size_t size = file ? size_t(file.tellg()) : 0, tail = SIZE_DIGITS + MARK.size();
    if (size < tail || read_at(file, size - MARK.size(), MARK.size()) != MARK) {
        return nullptr;
    }
    const size_t length = std::min<size_t>(std::stoul(read_at(file, size - tail, SIZE_DIGITS)), size - tail);
    return Json::parse(read_at(file, size - tail - length, length));
}

} // namespace

NewSlotFile::~NewSlotFile() {
    std::error_code ignored;
    fs::remove(fs::u8path(temporary_), ignored);
}

void NewSlotFile::begin(const std::string & path) {
    uint32_t magic = 0;
    std::ifstream(fs::u8path(path), std::ios::binary).read(reinterpret_cast<char *>(&magic), sizeof magic);
    if (fs::exists(fs::u8path(path)) && magic != LLAMA_STATE_SEQ_MAGIC && !fs::is_empty(fs::u8path(path))) {
        throw std::invalid_argument(fs::u8path(path).filename().u8string() + " exists and is not a saved slot; choose another name");
    }
    path_ = path;
    temporary_ = path + "." + std::to_string(ggml_time_us()) + ".part";
    create_private_file(fs::u8path(temporary_));
}

void NewSlotFile::complete(const common_params & params, const std::vector<common_adapter_lora_info> & adapters) {
    Json origin = { { "server", what_shapes_a_state(params) }, { "adapters", Json::object() } };
    for (const common_adapter_lora_info & adapter : adapters) {
        if (adapter.scale != 0) {
            origin["adapters"][fingerprint(adapter.path)] = adapter.scale;
        }
    }
    const std::string text = origin.dump(), tail = text + string_format("%08zu", text.size()) + MARK;
    if (!(std::ofstream(fs::u8path(temporary_), std::ios::binary | std::ios::app) << tail << std::flush)) {
        throw std::runtime_error("cannot write " + temporary_);
    }
    fs::rename(fs::u8path(temporary_), fs::u8path(path_));
}

std::vector<common_adapter_lora_info> check_slot_file(const std::string & path, const common_params & params) {
    std::vector<common_adapter_lora_info> adapters = params.lora_adapters;
    Json origin = recorded_origin(path);
    if (origin.is_null()) {
        return adapters;
    }
    const Json here = what_shapes_a_state(params);
    for (const auto & item : origin.at("server").items()) {
        if (item.value().dump() != field(here, item.key()).dump()) {
            throw std::invalid_argument("it was saved with other " + item.key());
        }
    }
    Json & scales = origin.at("adapters");
    for (common_adapter_lora_info & adapter : adapters) {
        const std::string key = fingerprint(adapter.path);
        adapter.scale = scales.value(key, 0.0f);
        scales.erase(key);
    }
    if (!scales.empty()) {
        throw std::invalid_argument("it was saved with a LoRA adapter that this server has not loaded");
    }
    return adapters;
}

} // namespace lh
