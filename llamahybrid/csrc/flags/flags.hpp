// llamahybrid's flags for llama.cpp's programs. common_params holds their values behind a pointer, so that
// llama.cpp needs no rebuild when one is added.
#pragma once

#include "arg.h"
#include "llamahybrid.h"

namespace lh {

// How the server drafts: see speculative/server_drafting.hpp. Python passes the same values to the same functions itself.
struct DraftFlags {
    bool enabled = false;
    int first_length = -1; // negative: always the longest
    int min_output = 0;
    std::string clusters;
    int n_searched = 0;
    std::string lora;
};

// Where --cache-disk keeps prompts, and for which weights: see lh_new_prompt_cache.
struct PromptFlags {
    std::string folder, weights;
};

struct Flags {
    lh_options options = lh_default_options(); // but for its texts, which are below
    std::string profile;
    DraftFlags draft;
    PromptFlags prompts;
    std::string planner; // see server/router.hpp
};

std::vector<common_arg> flag_definitions();
// Gives --cache-ram to our prompt cache. The flags that tuned llama.cpp's own then say that they have no effect.
void redefine_prompt_flags(std::vector<common_arg> & flags);

// Throws std::invalid_argument for flags that do not go together.
void check_flags(const common_params & params);

const Flags & flags_of(const common_params & params);
// Its texts live as long as the flags of `params`.
lh_options options_of(const common_params & params);

llama_model * load_model(const std::vector<std::string> & paths, const llama_model_params & params, const lh_options * options);

} // namespace lh
