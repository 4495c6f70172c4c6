#pragma once

// llama.cpp's errors in each protocol's own shape and words. Agents compact a conversation when they recognise that it is too long.

#include "json.h"

namespace lh {

// Each takes llama.cpp's {"code", "message", "type"} and gives the object that the protocol has under "error".
common_json openai_error(const common_json & error, const std::string & prompt_field);
common_json anthropic_error(const common_json & error);

// The body of an error from this route. llama.cpp's own routes keep their shape.
std::string reworded_error(const std::string & path, const std::string & body);

} // namespace lh
