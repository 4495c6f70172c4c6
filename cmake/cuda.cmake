# Gets the CUDA toolkit ready. buildsystem/cuda.py has chosen which.

option(LLAMAHYBRID_CUDA_WHEELS "Take the CUDA toolkit from NVIDIA's wheels" OFF)

if (GGML_CUDA AND LLAMAHYBRID_CUDA_WHEELS)
    set(CUDAToolkit_ROOT "${PROJECT_BINARY_DIR}/cuda-toolkit")
    execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/buildsystem/cuda_wheels.py"
        "${CUDAToolkit_ROOT}" "${CMAKE_C_COMPILER}" "${CMAKE_AR}" RESULT_VARIABLE failed ERROR_VARIABLE reason)
    if (failed)
        message(FATAL_ERROR "${reason}")
    endif()
    set(CMAKE_CUDA_COMPILER "${CUDAToolkit_ROOT}/bin/nvcc${CMAKE_EXECUTABLE_SUFFIX}" CACHE FILEPATH "" FORCE)
endif()

if (GGML_CUDA)
    if (NOT MSVC AND NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
        set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")  # nvcc would take the path's gcc, whatever CXX says
    endif()
    find_package(CUDAToolkit REQUIRED)
    # buildsystem/cuda.py passes these over, unless the user names one.
    if (CUDAToolkit_VERSION MATCHES "^13\\.2\\.(51|78)$")
        message(FATAL_ERROR " llamahybrid: nvcc ${CUDAToolkit_VERSION} makes code with which some quants write gibberish: "
            "name no toolkit, so that the build takes NVIDIA's wheels, or install CUDA 13.2.2 or later.")
    endif()
    if (NOT CMAKE_CUDA_COMPILER)
        set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}" CACHE FILEPATH "")
    endif()
endif()

# CMake's own test would bury the reason in a page of output.
function(llamahybrid_check_nvcc)
    set(host "${CMAKE_CXX_COMPILER}")
    if (CMAKE_CUDA_HOST_COMPILER)
        set(host "${CMAKE_CUDA_HOST_COMPILER}")
    elseif (DEFINED ENV{CUDAHOSTCXX})
        set(host "$ENV{CUDAHOSTCXX}")
    endif()
    separate_arguments(flags NATIVE_COMMAND "${CMAKE_CUDA_FLAGS} $ENV{CUDAFLAGS}")
    file(WRITE "${PROJECT_BINARY_DIR}/nvcc-check.cu" "")
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" -ccbin "${host}" ${flags} -E nvcc-check.cu
        WORKING_DIRECTORY "${PROJECT_BINARY_DIR}" RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE said)
    if (failed)
        if (said MATCHES "(unsupported [^!\n]*![^!.\n]*|nvcc fatal[^\n]*)")
            set(said "${CMAKE_MATCH_1}")
        endif()
        # The leading space keeps CMake from folding the line.
        message(FATAL_ERROR " llamahybrid: nvcc ${CUDAToolkit_VERSION} refuses ${host} (${said}): install a compiler "
            "that it supports and name it in CXX, or build for the CPU alone with CMAKE_ARGS=-DGGML_CUDA=OFF.")
    endif()
endfunction()

if (GGML_CUDA AND CUDAToolkit_NVCC_EXECUTABLE)
    llamahybrid_check_nvcc()
endif()

# Says where the installed backend finds cuBLAS. No folder of the build may go in: a stub lies there.
function(llamahybrid_link_cuda site_packages)
    set_property(TARGET ggml-cuda PROPERTY INSTALL_RPATH_USE_LINK_PATH OFF)
    if (LLAMAHYBRID_CUDA_WHEELS)
        set_property(TARGET ggml-cuda APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${site_packages}/nvidia/cu13/lib")
        # PyTorch may pin a runtime older than this compiler.
        get_property(linked TARGET ggml-cuda PROPERTY LINK_LIBRARIES)
        list(TRANSFORM linked REPLACE "^CUDA::cudart$" "CUDA::cudart_static")
        set_property(TARGET ggml-cuda PROPERTY LINK_LIBRARIES ${linked})
    else()
        set_property(TARGET ggml-cuda APPEND PROPERTY INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")
    endif()
endfunction()
