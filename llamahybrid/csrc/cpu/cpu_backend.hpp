#pragma once

#include "ggml-backend.h"
#include "ggml-cpu.h"

// The CPU backend is a plug-in, chosen at run time to suit the processor, so nothing links to it.
#define LH_CPU_FUNCTION(name) reinterpret_cast<decltype(&name)>(ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("CPU"), #name))
