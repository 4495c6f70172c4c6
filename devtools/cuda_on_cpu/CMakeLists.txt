# Builds ggml-cuda for the CPU, as the plug-in llamahybrid_cuda. scripts/check-cuda-kernels runs this.
cmake_minimum_required(VERSION 3.21)
project(cuda-on-cpu CXX)

set(CUDA_HEADERS "" CACHE PATH "The folder of cuda_runtime_api.h and cublas_v2.h")
set(GGML_BASE "" CACHE FILEPATH "The package's libllamahybrid-ggml-base.so")
if (NOT (CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"))
    message(FATAL_ERROR "CUDA's kernels run on the CPU only on x86-64 Linux, with GCC 12 or later")
endif()
find_package(Python REQUIRED COMPONENTS Interpreter)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
set(ggml "${root}/vendor/src/vendor/llama.cpp/ggml")
set(translated "${PROJECT_BINARY_DIR}/translated")
execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/translate.py" "${translated}"
    "${ggml}/src/ggml-cuda" "${root}/llamahybrid/csrc/cuda" COMMAND_ERROR_IS_FATAL ANY)

# What the tests' models need. All of ggml-cuda would take several times as long.
set(sources
    acc add-id arange argmax argsort batch-copy binbcast clamp concat convert cpy cumsum diag fattn fattn-tile fill fwht
    gated-delta-net-mma gated_delta_net getrows ggml-cuda lightning-indexer mean mmf mmid mmq mmq-few mmvf mmvq
    moe-weighted-reduction norm pad quantize rope scale set set-rows softmax ssm-conv sum sumrows top-k top-k-mask
    topk-moe tri unary template-instances/fattn-vec-instance-f16-f16)
foreach (type iq3_s iq4_nl iq4_xs mxfp4 q4_k q5_k q6_k q8_0)
    list(APPEND sources template-instances/mmq-instance-${type})
endforeach()
foreach (columns RANGE 1 16)
    list(APPEND sources template-instances/mmf-instance-ncols_${columns})
endforeach()
foreach (columns 1-ncols2_8 2-ncols2_8 4-ncols2_8 8-ncols2_8 4-ncols2_2 8-ncols2_2 16-ncols2_2 32-ncols2_2)
    list(APPEND sources template-instances/fattn-mma-f16-instance-ncols1_${columns})
endforeach()
list(TRANSFORM sources REPLACE ".+" "${translated}/ggml-cuda/\\0.cu")
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)

find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if (NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-mavx2 -mfma -mf16c -fno-strict-aliasing -fcf-protection=none)
include_directories(include)
include_directories(SYSTEM "${CUDA_HEADERS}")

file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(runtime OBJECT ${runtime_sources})
target_compile_options(runtime PRIVATE -O2 -fopenmp-simd -Wall -Wextra -Werror)

set(GGML_CUDA_FA_QUANTS f16-f16)
include("${ggml}/cmake/common.cmake")
ggml_cuda_fattn_vec_instances("${translated}/ggml-cuda" unused)  # for the macros that it defines
add_library(kernels OBJECT ${sources})
target_include_directories(kernels PRIVATE "${translated}" "${root}/llamahybrid/csrc" "${ggml}/include" "${ggml}/src")
target_compile_definitions(kernels PRIVATE
    NDEBUG GGML_BACKEND_BUILD GGML_BACKEND_DL GGML_BACKEND_SHARED GGML_SHARED GGML_CUDA_USE_GRAPHS GGML_SCHED_MAX_COPIES=4)
# As nvcc has it: every file sees the runtime's header, and a vector needs no more alignment than its type.
target_compile_options(kernels PRIVATE -O1 -w -fpermissive -Wno-narrowing -fwrapv -Wa,-muse-unaligned-vector-move
    "SHELL:-include cuda_runtime.h")

set(objects $<TARGET_OBJECTS:runtime> $<TARGET_OBJECTS:kernels>)
add_custom_command(OUTPUT unbuilt.cpp DEPENDS unbuilt.py runtime kernels ${objects} COMMAND_EXPAND_LISTS
    COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/unbuilt.py" unbuilt.cpp "${GGML_BASE}" "${objects}")
add_library(ggml-cuda MODULE ${objects} unbuilt.cpp)
target_link_libraries(ggml-cuda PRIVATE "${GGML_BASE}")
target_link_options(ggml-cuda PRIVATE LINKER:--no-undefined)

set(plugin "${PROJECT_BINARY_DIR}/plugin/llamahybrid_cuda")
set_target_properties(ggml-cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${plugin}")
configure_file("${root}/vendor/pin.json" "${plugin}/pin.json" COPYONLY)
