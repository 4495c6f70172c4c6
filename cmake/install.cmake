# Gives the libraries private names and lays them out beside the private ctypes layer.

set(layer llamahybrid/_llama_cpp)
set(libraries ggml-base ggml llama llama-common mtmd llama-server-impl)
set(programs llama-server ${LLAMAHYBRID_TARGETS})
if (GGML_RPC)
    list(APPEND programs ggml-rpc-server)
endif()

# With llama.cpp's own names, a stock llama-cpp-python in the same process would bind to ours.
foreach (library IN LISTS libraries)
    set_target_properties(${library} PROPERTIES OUTPUT_NAME llamahybrid-${library})
endforeach()

# A wheel holds no symbolic links, so each library is one unversioned file.
foreach (library IN LISTS libraries GGML_AVAILABLE_BACKENDS)
    set_property(TARGET ${library} PROPERTY VERSION)
    set_property(TARGET ${library} PROPERTY SOVERSION)
endforeach()

function(install_licence name path)
    install(FILES "${path}" DESTINATION ${layer}/licences RENAME ${name}.txt COMPONENT llamahybrid)
endfunction()

if (LLAMAHYBRID_PLUGIN)
    set(layer llamahybrid_${LLAMAHYBRID_PLUGIN})
    set(backends ${layer})
    set(site_packages "..")
else()
    set(backends ${layer}/lib)
    set(site_packages "../../..")
endif()
if (TARGET ggml-cuda)
    llamahybrid_link_cuda(${site_packages})
    get_property(architectures TARGET ggml-cuda PROPERTY CUDA_ARCHITECTURES)
    file(WRITE "${PROJECT_BINARY_DIR}/cuda-architectures.txt" "${architectures}\n")
    install(FILES "${PROJECT_BINARY_DIR}/cuda-architectures.txt" DESTINATION ${backends} COMPONENT llamahybrid)
endif()

# Windows has no RPATH, so the package is told where the toolkit's DLLs are.
if (WIN32 AND TARGET ggml-hip)
    cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH programs_of_toolkit)
elseif (WIN32 AND TARGET ggml-cuda AND NOT LLAMAHYBRID_CUDA_WHEELS)
    set(programs_of_toolkit "${CUDAToolkit_BIN_DIR}")
endif()
if (programs_of_toolkit)
    cmake_path(GET programs_of_toolkit PARENT_PATH toolkit)
    file(WRITE "${PROJECT_BINARY_DIR}/toolkit-folder.txt" "${toolkit}\n")
    install(FILES "${PROJECT_BINARY_DIR}/toolkit-folder.txt" DESTINATION ${backends} COMPONENT llamahybrid)
endif()

# A plug-in fits only the ggml that it was built with, so both sides carry the pin.
install(FILES vendor/pin.json DESTINATION ${layer} COMPONENT llamahybrid)
install_licence(llama.cpp "${LLAMA_DIR}/LICENSE")
if (LLAMAHYBRID_PLUGIN)
    add_custom_target(llamahybrid-all ALL DEPENDS ggml-${LLAMAHYBRID_PLUGIN})
    install(TARGETS ggml-${LLAMAHYBRID_PLUGIN} LIBRARY DESTINATION ${layer} COMPONENT llamahybrid)
    return()
endif()

add_custom_target(llamahybrid-all ALL)
add_dependencies(llamahybrid-all ${libraries} ${programs})

install(TARGETS ${libraries} ${programs} ${GGML_AVAILABLE_BACKENDS}
    LIBRARY DESTINATION ${layer}/lib COMPONENT llamahybrid
    RUNTIME DESTINATION ${layer}/lib COMPONENT llamahybrid
    ARCHIVE DESTINATION unused COMPONENT unused
    PRIVATE_HEADER DESTINATION unused COMPONENT unused
    PUBLIC_HEADER DESTINATION unused COMPONENT unused)
option(LLAMAHYBRID_SHIP_RUNTIME "Put MSVC's runtime libraries beside ours" OFF)
if (LLAMAHYBRID_SHIP_RUNTIME)
    set(CMAKE_INSTALL_OPENMP_LIBRARIES ON)
    set(CMAKE_INSTALL_SYSTEM_RUNTIME_DESTINATION ${layer}/lib)
    set(CMAKE_INSTALL_SYSTEM_RUNTIME_COMPONENT llamahybrid)
    include(InstallRequiredSystemLibraries)
endif()
install(DIRECTORY "${PYTHON_LAYER_DIR}/" DESTINATION ${layer} COMPONENT llamahybrid)

install_licence(llama-cpp-python "${UPSTREAM_DIR}/LICENSE.md")
install_licence(nlohmann-json "${LLAMA_DIR}/licenses/LICENSE-jsonhpp")
install_licence(cpp-httplib "${LLAMA_DIR}/vendor/cpp-httplib/LICENSE")
install_licence(sha256 "${LLAMA_DIR}/vendor/hash/sha256/LICENSE")
install_licence(rotate-bits "${LLAMA_DIR}/vendor/hash/rotate-bits/LICENSE.md")
install_licence(xxhash "${LLAMA_DIR}/vendor/hash/xxhash/LICENSE")
