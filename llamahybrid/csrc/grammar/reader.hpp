#pragma once

#include "grammar/formulas.hpp"

namespace lh::schemas {

// Reads what can be reached from the root. A keyword that is wrong, or that no grammar holds, is noted and left out.
FormulaId read_schema(Formulas & formulas, const Json & root);

} // namespace lh::schemas
