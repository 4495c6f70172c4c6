#pragma once

// What the server's prompts on disk depend on, beyond what the prompt cache learns from the context.

#include "common.h"

namespace lh {

// The weights that --cache-disk-weights names, and each flag that changes the keys and values that they give.
std::string weights_and_settings(const common_params & params);

// It changes when one of the model's files is replaced.
std::string versions_of_files(const common_params & params);

} // namespace lh
