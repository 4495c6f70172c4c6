#include "server/prompt_origin.hpp"

#include "flags/flags.hpp"

#include <sstream>

namespace lh {
namespace {

namespace fs = std::filesystem;

void add_override(std::ostream & text, const llama_model_kv_override & each) {
    text << ' ' << each.key << '=';
    switch (each.tag) {
        case LLAMA_KV_OVERRIDE_TYPE_INT: text << each.val_i64; break;
        case LLAMA_KV_OVERRIDE_TYPE_FLOAT: text << each.val_f64; break;
        case LLAMA_KV_OVERRIDE_TYPE_BOOL: text << each.val_bool; break;
        case LLAMA_KV_OVERRIDE_TYPE_STR: text << each.val_str; break;
    }
}

} // namespace

std::string weights_and_settings(const common_params & params) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text.precision(17);
    text << flags_of(params).prompts.weights << " kv " << params.cache_type_k << ' ' << params.cache_type_v << " rope " << params.rope_scaling_type;
    for (const llama_model_kv_override & each : params.kv_overrides) {
        if (each.key[0]) { // an empty one ends the list
            add_override(text, each);
        }
    }
    if (!params.mmproj.path.empty()) { // an image that must fit a ubatch is scaled down to it
        text << " images " << params.mmproj.url << ' ' << params.image_min_tokens << ' ' << params.image_max_tokens << ' ' << params.n_ubatch << ' ' << params.video_fps << ' '
             << params.video_timestamp_interval_ms;
    }
    if (params.speculative.draft.ctx_dft) {
        text << " drafter " << flags_of(params).draft.lora << ' ' << params.speculative.draft.cache_type_k << ' ' << params.speculative.draft.cache_type_v;
        for (const common_speculative_type type : params.speculative.types) {
            text << ' ' << type;
        }
    }
    return text.str();
}

std::string versions_of_files(const common_params & params) {
    std::string versions;
    for (const common_params_model * model : { &params.model, &params.mmproj, &params.speculative.draft.mparams }) {
        for (const std::string & path : model->get_paths()) {
            std::error_code none;
            const auto changed_at = static_cast<long long>(fs::last_write_time(fs::u8path(path), none).time_since_epoch().count());
            versions += std::to_string(fs::file_size(fs::u8path(path), none)) + ' ' + std::to_string(changed_at) + ' ';
        }
    }
    return versions;
}

} // namespace lh
