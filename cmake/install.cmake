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

# CMake takes the toolkit's folder for a system one, but the loader may not know it.
if (TARGET ggml-cuda)
    find_package(CUDAToolkit REQUIRED)
    set_property(TARGET ggml-cuda APPEND PROPERTY INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")
endif()

add_custom_target(llamahybrid-all ALL)
add_dependencies(llamahybrid-all ${libraries} ${programs})

install(TARGETS ${libraries} ${programs} ${GGML_AVAILABLE_BACKENDS}
    LIBRARY DESTINATION ${layer}/lib COMPONENT llamahybrid
    RUNTIME DESTINATION ${layer}/lib COMPONENT llamahybrid
    ARCHIVE DESTINATION unused COMPONENT unused
    PRIVATE_HEADER DESTINATION unused COMPONENT unused
    PUBLIC_HEADER DESTINATION unused COMPONENT unused)
install(DIRECTORY "${PYTHON_LAYER_DIR}/" DESTINATION ${layer} COMPONENT llamahybrid)

function(install_licence name path)
    install(FILES "${path}" DESTINATION ${layer}/licences RENAME ${name}.txt COMPONENT llamahybrid)
endfunction()
install_licence(llama-cpp-python "${UPSTREAM_DIR}/LICENSE.md")
install_licence(llama.cpp "${LLAMA_DIR}/LICENSE")
install_licence(nlohmann-json "${LLAMA_DIR}/licenses/LICENSE-jsonhpp")
install_licence(cpp-httplib "${LLAMA_DIR}/vendor/cpp-httplib/LICENSE")
install_licence(sha256 "${LLAMA_DIR}/vendor/hash/sha256/LICENSE")
install_licence(rotate-bits "${LLAMA_DIR}/vendor/hash/rotate-bits/LICENSE.md")
install_licence(xxhash "${LLAMA_DIR}/vendor/hash/xxhash/LICENSE")
