#pragma once

#include "json.h"

#include <string>

namespace lh {

// Throws std::invalid_argument, naming `field` and the keyword, unless all that the schema's grammar lets through fits the schema.
void check_schema(const common_json & schema, const std::string & field);

// The same for a strict tool, whose parameters some templates write one by one.
void check_tool_schema(const common_json & schema, const std::string & field);

// The same for a schema whose request has no "strict" to turn off.
void check_bare_schema(const common_json & schema, const std::string & field);

} // namespace lh
