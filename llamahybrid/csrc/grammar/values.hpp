#pragma once

// A compiled schema as llama.cpp's tree of nodes, which its tool-call parsers walk and its converter turns into GBNF.
// An array or an object has llama.cpp's own class where that can say all about it. Every other node is of a subclass.

#include "grammar/compiler.hpp"
#include "json-schema.h"

namespace lh {

// Throws std::runtime_error if the schema is past the limits. Keywords that no grammar holds are left out.
common_chat_schema_document schema_document(const common_json & schema);

// Whether the root's properties, each by itself, say all about an object.
bool has_plain_root(const schemas::CompiledSchema & compiled, const common_json & schema);

// GBNF for the JSON of a node, if it is one of ours. Its rules are added to `rules`, and `rule_of` gives that of a child.
std::optional<std::string> value_rule(const common_chat_schema & schema, GbnfRules & rules, const std::function<std::string(const common_chat_schema &)> & rule_of);

// The texts that keep to a string's limits, with `max_length` in the place of its own.
Regexes::Id strings_within(Regexes & r, const common_chat_schema_string & string, int max_length);

} // namespace lh
