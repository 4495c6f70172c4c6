// The variables that the engine reads. Everything else comes as lh_options.
#pragma once

#include <cstdlib>
#include <string>

#ifdef _WIN32
extern "C" __declspec(dllimport) unsigned long __stdcall GetEnvironmentVariableA(const char * name, char * value, unsigned long size);
#endif

namespace lh::environment {

// Empty if it is not set. On Windows each C runtime has its own copy for getenv, and Python may use another than ours.
inline std::string variable(const char * name) {
#ifdef _WIN32
    std::string value(GetEnvironmentVariableA(name, nullptr, 0), '\0');
    value.resize(GetEnvironmentVariableA(name, value.data(), static_cast<unsigned long>(value.size())));
    return value;
#else
    const char * value = std::getenv(name);
    return value ? value : "";
#endif
}

inline std::string cpu_kernels() { return variable("LLAMAHYBRID_CPU_KERNELS"); }
inline std::string emulated_machine() { return variable("LLAMAHYBRID_EMULATE"); }

inline double profile_save_seconds() {
    const std::string chosen = variable("LLAMAHYBRID_PROFILE_SAVE_SECONDS");
    return chosen.empty() ? 60 : std::atof(chosen.c_str());
}

// ggml's backends read this one, and the emulated device does as they do.
inline std::string ggml_offload_batch() { return variable("GGML_OP_OFFLOAD_MIN_BATCH"); }

} // namespace lh::environment
