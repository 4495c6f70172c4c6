#pragma once

// What llama-server's conversions of OpenAI's and Anthropic's requests would refuse or drop.
// A tidy_ function throws std::invalid_argument, naming the field, for what cannot be obeyed.

#include "chat.h"

namespace lh {

common_json tidy_completion_request(common_json body);
common_json tidy_responses_request(common_json body);
common_json tidy_anthropic_request(common_json body);

} // namespace lh
