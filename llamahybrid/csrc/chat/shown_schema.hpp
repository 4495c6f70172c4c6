#pragma once

#include "json.h"

namespace lh {

// Adds a message with the schema of a `json_schema` format to a tidy request, as a grammar cannot carry what the fields mean.
// It follows the first of the latest questions that were answered in this format. So what comes before it is reused whatever
// the schema is, and the conversation's next turn finds it in the same place.
void show_schema(common_json & body);

} // namespace lh
