#pragma once

#include "json-schema-to-grammar.h"

namespace lh {

// builder.add_schema for a call's arguments, where an object's members may come in any order. `name` must be unique.
std::string add_arguments(const common_grammar_builder & builder, const std::string & name, const common_chat_schema & schema);

} // namespace lh
