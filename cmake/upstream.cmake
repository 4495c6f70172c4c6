# Fetches and patches llama.cpp, and adds it to the build.

set(UPSTREAM_DIR "${PROJECT_SOURCE_DIR}/vendor/src")
set(LLAMA_DIR "${UPSTREAM_DIR}/vendor/llama.cpp")
set(PYTHON_LAYER_DIR "${PROJECT_BINARY_DIR}/python-layer")

file(GLOB patches CONFIGURE_DEPENDS patches/*.patch)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patches} vendor/pin.json buildsystem/upstream.py)
execute_process(
    COMMAND "${Python_EXECUTABLE}" -m buildsystem.upstream prepare --python-layer "${PYTHON_LAYER_DIR}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" RESULT_VARIABLE failed ERROR_VARIABLE reason)
if (failed)
    message(FATAL_ERROR "${reason}")
endif()

# Upstream would ask git, and get this repository's commit.
file(READ vendor/pin.json pin)
string(JSON LLAMA_BUILD_COMMIT GET "${pin}" llama_cpp_commit)
set(LLAMA_BUILD_NUMBER 0)
set(GIT_EXE "")

# What the package depends on.
set(BUILD_SHARED_LIBS ON)
set(GGML_BACKEND_DL ON CACHE BOOL "" FORCE)
set(GGML_NATIVE OFF CACHE BOOL "" FORCE)
foreach (part COMMON TOOLS SERVER)
    set(LLAMA_BUILD_${part} ON CACHE BOOL "" FORCE)
endforeach()

# Defaults that CMAKE_ARGS may override.
set(GGML_CUDA_NCCL OFF CACHE BOOL "")
set(GGML_RPC ON CACHE BOOL "")
set(LLAMA_USE_PREBUILT_UI OFF CACHE BOOL "")
set(LLAMA_OPENSSL OFF CACHE BOOL "")
if (CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    set(GGML_CPU_ALL_VARIANTS ON CACHE BOOL "")
    set(GGML_CPU_VARIANTS "x64;haswell;icelake" CACHE STRING "CPU backends to build; empty for all")
elseif (CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    set(GGML_CPU_ALL_VARIANTS ON CACHE BOOL "")
endif()

# The libraries find each other in whatever folder they are installed to.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if (NOT LLAMAHYBRID_PLUGIN)
    set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
endif()
if (APPLE)
    set(CMAKE_INSTALL_RPATH "@loader_path")
else()
    set(CMAKE_INSTALL_RPATH "$ORIGIN")
endif()

set(CMAKE_UNITY_BUILD_RELOCATABLE ON)  # or ccache shares llama.cpp's unity files with no other checkout
add_subdirectory("${LLAMA_DIR}" llama.cpp EXCLUDE_FROM_ALL)

# The patches' call sites include our headers.
foreach (target ggml-base ggml-cuda ggml-hip ggml-musa llama llama-common server-context llama-server-impl)
    if (TARGET ${target})
        target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/llamahybrid/csrc")
    endif()
endforeach()
