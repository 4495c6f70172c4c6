#include "flags/flags.hpp"

#include "log.h"

#include <sstream>
#include <stdexcept>

namespace lh {

namespace {

// Copies of common_params share their flags until one is changed.
Flags & to_change(common_params & params) {
    const auto copy = std::make_shared<Flags>(flags_of(params));
    params.lh_flags = copy;
    return *copy;
}

double number(const std::string & text) {
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());
    double value = 0;
    if (!(stream >> value) || !stream.eof() || value < 0 || value > INT32_MAX) {
        throw std::invalid_argument("it must be a number from 0 to 2147483647");
    }
    return value;
}

lh_prefill_rates rates(const std::string & text) {
    std::vector<double> values;
    for (const std::string & each : string_split<std::string>(text, ',')) {
        values.push_back(number(each));
    }
    if (values.size() != 4 || std::count(values.begin(), values.end(), 0.0)) {
        throw std::invalid_argument("it must be four numbers above 0, with commas between them");
    }
    return { values[0], values[1], values[2], values[3] };
}

std::vector<common_arg> engine_flags() {
    using Text = const std::string &;
    return {
        common_arg({ "--moe-cache-hybrid" },
            "compute the experts in the MoE cache on the GPU and the others on the CPU, at the same time (needs --moe-cache-mib)",
            [](common_params & params) { to_change(params).options.moe_cache_hybrid = true; }).set_env("LLAMA_ARG_MOE_CACHE_HYBRID"),
        common_arg({ "--moe-cache-upload-mib" }, "N",
            string_format("MiB of experts that the hybrid cache may upload per token; 0 freezes it (default: %g)", lh_default_options().moe_cache_upload_mib),
            [](common_params & params, Text value) { to_change(params).options.moe_cache_upload_mib = number(value); }).set_env("LLAMA_ARG_MOE_CACHE_UPLOAD_MIB"),
        common_arg({ "--moe-cache-profile" }, "FNAME",
            "expert profile that the hybrid cache starts from and saves to",
            [](common_params & params, Text value) { to_change(params).profile = value; }).set_env("LLAMA_ARG_MOE_CACHE_PROFILE"),
        common_arg({ "--moe-ram-mib" }, "N",
            "MiB of RAM for experts; the rest are read from disk when they are needed; 0 rules that out",
            [](common_params & params, Text value) { to_change(params).options.moe_ram_mib = number(value); }).set_env("LLAMA_ARG_MOE_RAM_MIB"),
        common_arg({ "--moe-pinned-mib" }, "N",
            "the most MiB of RAM to pin for experts, in whole layers; the other layers' experts stay mapped",
            [](common_params & params, Text value) { to_change(params).options.moe_pinned_mib = number(value); }).set_env("LLAMA_ARG_MOE_PINNED_MIB"),
        common_arg({ "--moe-prefill-rates" }, "PCIE,READ,BATCH,TFLOPS",
            "rates by which the hybrid cache splits a prompt's experts between the GPU and the CPU: GB/s of PCIe, of the CPU for an expert's "
            "first token and for each further one, and the GPU's TFLOPS (`llamahybrid serve` measures them)",
            [](common_params & params, Text value) { to_change(params).options.prefill_rates = rates(value); }),
    };
}

std::vector<common_arg> server_flags() {
    using Text = const std::string &;
    return {
        common_arg({ "--cache-disk" }, "N",
            "keep the prompt cache on disk too, within N MiB, so that it lasts across restarts (default: 0, as it holds your prompts)",
            [](common_params & params, Text value) { to_change(params).options.prompt_cache_disk_mib = number(value); }).set_env("LLAMA_ARG_CACHE_DISK"),
        common_arg({ "--cache-disk-folder" }, "PATH",
            "the folder for --cache-disk, which must exist (`llamahybrid serve` sets it)",
            [](common_params & params, Text value) { to_change(params).prompts.folder = value; }),
        common_arg({ "--cache-disk-weights" }, "HASH",
            "names the weights of the model, its vision file and its drafter, whose prompts --cache-disk keeps (`llamahybrid serve` sets it)",
            [](common_params & params, Text value) { to_change(params).prompts.weights = value; }),
        common_arg({ "--models-planner" }, "JSON",
            "the command, as a list of words, that lists the router's models and plans each one (`llamahybrid serve` sets it)",
            [](common_params & params, Text value) { to_change(params).planner = value; }),
    };
}

void warn_of_no_effect(const char * flag) {
    LOG_WRN("%s has no effect: the prompt cache chooses its checkpoints and slots itself, within --cache-ram\n", flag);
}

std::vector<common_arg> draft_flags() {
    using Text = const std::string &;
    return {
        common_arg({ "--spec-llamahybrid" },
            "draft with llamahybrid's lengths, head and n-grams, as the five flags below say (`llamahybrid serve` sets them all for a --drafter)",
            [](common_params & params) { to_change(params).draft.enabled = true; }),
        common_arg({ "--spec-first-length" }, "N",
            "length of the first drafts, which then follows their speed (default: always --spec-draft-n-max)",
            [](common_params & params, Text value) { to_change(params).draft.first_length = int(number(value)); }),
        common_arg({ "--spec-min-output" }, "N",
            "draft nothing when fewer tokens than this are left of a reply",
            [](common_params & params, Text value) { to_change(params).draft.min_output = int(number(value)); }),
        common_arg({ "--spec-head-clusters" }, "FNAME",
            "clusters of the drafter's output head",
            [](common_params & params, Text value) { to_change(params).draft.clusters = value; }),
        common_arg({ "--spec-head-topk" }, "N",
            "how many of those clusters to search",
            [](common_params & params, Text value) { to_change(params).draft.n_searched = int(number(value)); }),
        common_arg({ "--spec-lora" }, "FNAME",
            "LoRA adapter for the drafter, as a GGUF",
            [](common_params & params, Text value) { to_change(params).draft.lora = value; }),
    };
}

} // namespace

std::vector<common_arg> flag_definitions() {
    std::vector<common_arg> all = engine_flags();
    for (common_arg & flag : draft_flags()) {
        all.push_back(flag.set_spec().set_examples({ LLAMA_EXAMPLE_SERVER }));
    }
    for (common_arg & flag : server_flags()) {
        all.push_back(flag.set_examples({ LLAMA_EXAMPLE_SERVER }));
    }
    return all;
}

void redefine_prompt_flags(std::vector<common_arg> & flags) {
    using Text = const std::string &;
    const auto redefine = [&](Text name, Text help, void (*handler)(common_params &, Text)) {
        for (common_arg & flag : flags) {
            if (std::count(flag.args.begin(), flag.args.end(), name)) {
                flag.help = flag.env ? help + "\n(env: " + flag.env + ")" : help;
                flag.handler_int = nullptr;
                flag.handler_string = handler;
            }
        }
    };
    const std::string unused = "has no effect, as the prompt cache decides this";
    redefine("--cache-ram", "MiB of RAM for the prompt cache; -1 sets no limit, and 0 keeps only what is in the slots (`llamahybrid serve` plans it)",
        [](common_params & params, Text value) { to_change(params).options.prompt_cache_mib = value == "-1" ? INT32_MAX : number(value); });
    redefine("--ctx-checkpoints", unused, [](common_params &, Text) { warn_of_no_effect("--ctx-checkpoints"); });
    redefine("--checkpoint-min-step", unused, [](common_params &, Text) { warn_of_no_effect("--checkpoint-min-step"); });
    redefine("--slot-prompt-similarity", unused, [](common_params &, Text) { warn_of_no_effect("--slot-prompt-similarity"); });
}

void check_flags(const common_params & params) {
    if (!flags_of(params).planner.empty()) { // each model's plan will complete them
        return;
    }
    const lh_options options = options_of(params);
    if (const char * problem = lh_check_options(&options, double(params.moe_cache_size) / (1 << 20), params.moe_cache_cpu_share, /* as_flags */ true)) {
        std::string message = problem;
        string_replace_all(message, "--prompt-cache-disk-mib", "--cache-disk");
        string_replace_all(message, "--prompt-cache-mib", "--cache-ram");
        throw std::invalid_argument("error: " + message);
    }
    const PromptFlags & prompts = flags_of(params).prompts;
    if (options.prompt_cache_disk_mib > 0 && (prompts.folder.empty() || prompts.weights.empty())) {
        throw std::invalid_argument("error: --cache-disk needs --cache-disk-folder and --cache-disk-weights, which `llamahybrid serve` sets");
    }
    const DraftFlags & draft = flags_of(params).draft;
    if (!draft.enabled && (draft.first_length >= 0 || draft.min_output || draft.n_searched || !draft.clusters.empty() || !draft.lora.empty())) {
        throw std::invalid_argument("error: --spec-first-length, --spec-min-output, --spec-head-* and --spec-lora need --spec-llamahybrid");
    }
}

const Flags & flags_of(const common_params & params) {
    static const Flags defaults;
    return params.lh_flags ? *params.lh_flags : defaults;
}

lh_options options_of(const common_params & params) {
    lh_options options = flags_of(params).options;
    options.moe_cache_profile = flags_of(params).profile.c_str();
    return options;
}

llama_model * load_model(const std::vector<std::string> & paths, const llama_model_params & params, const lh_options * options) {
    std::vector<const char *> texts;
    for (const std::string & path : paths) {
        texts.push_back(path.c_str());
    }
    return lh_load_model(texts.data(), texts.size(), &params, options);
}

} // namespace lh
