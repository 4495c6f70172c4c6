#pragma once

#include "json.h"

namespace lh {

// Most templates show tools' results without ids, so the model pairs them with the calls by their order.
// This gives them that order, and an empty result to a call that was skipped.
void order_results(common_json & messages);

} // namespace lh
