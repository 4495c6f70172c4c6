# Finds the compilers, and picks a GPU backend unless CMAKE_ARGS has picked one.

include(CheckLanguage)

check_language(CXX)
if (NOT CMAKE_CXX_COMPILER)
    unset(CMAKE_CXX_COMPILER CACHE)  # look again next time
    message(FATAL_ERROR
        "llamahybrid compiles llama.cpp and found no working C++ compiler. Install one and try again:\n"
        "  Debian, Ubuntu: apt install build-essential\n"
        "  Fedora:         dnf install gcc-c++\n"
        "  macOS:          xcode-select --install\n"
        "  Windows:        Visual Studio Build Tools, with 'Desktop development with C++'")
endif()

function(llamahybrid_detect_cuda)
    if (DEFINED GGML_CUDA OR GGML_VULKAN OR GGML_HIP OR GGML_SYCL)
        return()
    endif()
    execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE failed OUTPUT_VARIABLE cards ERROR_QUIET)
    if (failed OR NOT cards MATCHES "GPU")
        message(STATUS "llamahybrid: no NVIDIA GPU found. CMAKE_ARGS=-DGGML_CUDA=ON or -DGGML_VULKAN=ON builds for a GPU anyway.")
        return()
    endif()
    find_package(CUDAToolkit QUIET)
    find_file(nvml_header nvml.h HINTS ${CUDAToolkit_INCLUDE_DIRS} NO_CACHE)
    if (CUDAToolkit_NVCC_EXECUTABLE AND TARGET CUDA::cublas AND nvml_header)
        message(STATUS "llamahybrid: building for CUDA ${CUDAToolkit_VERSION}")
        set(GGML_CUDA ON CACHE BOOL "")
        if (NOT DEFINED CMAKE_CUDA_COMPILER)
            set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}" CACHE FILEPATH "")
        endif()
        if (NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.24)
            set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "")
        endif()
    else()
        message(WARNING "llamahybrid: this machine has an NVIDIA GPU but no whole CUDA toolkit "
            "(nvcc, cuBLAS and nvml.h), so this build will not use the GPU. Install the toolkit and build again.")
    endif()
endfunction()
