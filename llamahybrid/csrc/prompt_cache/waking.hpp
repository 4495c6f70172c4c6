// For llama-server, which frees its contexts while it sleeps.
#pragma once

#include "llamahybrid.h"

// Moves what `older` has in RAM to `cache`. This and freeing it are all that `older` allows once its context is gone.
extern "C" LLAMA_API void lh_take_prompts_from(lh_prompt_cache * cache, lh_prompt_cache * older);
