// Which kernel multiplies each type of weights on this processor.
#pragma once

#include "cpu/kernels/row_kernel.hpp"

namespace lh {

// The one that LLAMAHYBRID_CPU_KERNELS names, or the fastest. Throws for a name that this processor lacks.
InstructionSet chosen_instruction_set();

// Ours, or else ggml's.
RowKernel kernel_for(const InstructionSet & set, ggml_type type);

// On any CPU. `dot` is null for a type that ggml cannot multiply.
RowKernel ggml_row_kernel(ggml_type type);

} // namespace lh
