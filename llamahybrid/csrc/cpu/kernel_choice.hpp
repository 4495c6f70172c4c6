// Which kernel multiplies each type of weights on this processor.
#pragma once

#include "cpu/kernels/row_kernel.hpp"

namespace lh {

// On Arm, llama.cpp's repacked kernels have matrix instructions that ours lack, so it keeps the dense weights that it can repack.
#if defined(__x86_64__) || defined(_M_X64)
constexpr bool MULTIPLIES_DENSE_WEIGHTS_IN_PLACE = true;
#else
constexpr bool MULTIPLIES_DENSE_WEIGHTS_IN_PLACE = false;
#endif

// The one that LLAMAHYBRID_CPU_KERNELS names, or the fastest. Throws for a name that this processor lacks.
InstructionSet chosen_instruction_set();

// Ours, or else ggml's.
RowKernel kernel_for(const InstructionSet & set, ggml_type type);

// On any CPU. `dot` is null for a type that ggml cannot multiply.
RowKernel ggml_row_kernel(ggml_type type);

} // namespace lh
