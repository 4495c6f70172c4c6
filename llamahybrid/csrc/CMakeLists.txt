option(LLAMAHYBRID_WERROR "Treat warnings in llamahybrid's own C++ as errors" OFF)
set(LLAMAHYBRID_SANITIZE "" CACHE STRING "Sanitizers for llamahybrid's own C++, as -fsanitize takes them")
if (LLAMAHYBRID_SANITIZE)
    set(sanitize -fsanitize=${LLAMAHYBRID_SANITIZE} -fno-sanitize-recover=all -g -O1)
    target_link_options(llama PRIVATE ${sanitize})
    if (LLAMAHYBRID_SANITIZE STREQUAL "thread")  # our op's threads meet at ggml's barriers
        set_source_files_properties("${LLAMA_DIR}/ggml/src/ggml-cpu/ggml-cpu.c" DIRECTORY "${LLAMA_DIR}/ggml/src"
            PROPERTIES COMPILE_OPTIONS "${sanitize}")
    endif()
endif()

function(llamahybrid_target target)
    target_compile_options(${target} PRIVATE ${sanitize})
    target_link_options(${target} PRIVATE ${sanitize})
    target_compile_features(${target} PRIVATE cxx_std_17)
    target_include_directories(${target} PRIVATE .)
    target_include_directories(${target} SYSTEM PRIVATE
        "${LLAMA_DIR}/include" "${LLAMA_DIR}/src" "${LLAMA_DIR}/ggml/include" "${LLAMA_DIR}/ggml/src")
    set_target_properties(${target} PROPERTIES
        POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden COMPILE_WARNING_AS_ERROR ${LLAMAHYBRID_WERROR})
    if (MSVC)  # whose defaults are not standard C++
        target_compile_options(${target} PRIVATE /permissive- /Zc:lambda /Zc:__cplusplus /utf-8 /bigobj)
        target_compile_definitions(${target} PRIVATE NOMINMAX= _CRT_SECURE_NO_WARNINGS)
    else()
        target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic)
    endif()
endfunction()

# The engine becomes part of libllama, whose internals it uses.
file(GLOB engine_sources CONFIGURE_DEPENDS api/*.cpp base/*.cpp cache/*.cpp cpu/*.cpp disk/*.cpp draft/*.cpp memory/*.cpp options/*.cpp policy/*.cpp probe/*.cpp
    prefill/*.cpp prompt_cache/*.cpp)
add_library(llamahybrid-engine OBJECT ${engine_sources})
llamahybrid_target(llamahybrid-engine)
target_compile_definitions(llamahybrid-engine PRIVATE LLAMA_BUILD LLAMA_SHARED GGML_SHARED)
target_sources(llama PRIVATE $<TARGET_OBJECTS:llamahybrid-engine>)
target_include_directories(llamahybrid-engine SYSTEM PRIVATE "${LLAMA_DIR}/vendor")
target_link_libraries(llama PRIVATE ${CMAKE_DL_LIBS} vendor::hash)

if (NOT MSVC)  # or GCC vectorises no comparison
    set_source_files_properties(cpu/activation.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
endif()

include(cpu/kernels/kernels.cmake)

# The emulated device is a ggml backend plug-in, with the machines' data compiled in.
file(READ emulator/machines.txt machines)
file(CONFIGURE OUTPUT machines.inc CONTENT "R\"(@machines@)\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS emulator/machines.txt)
file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(llamahybrid-emulated MODULE ${emulator_sources})
llamahybrid_target(llamahybrid-emulated)
target_include_directories(llamahybrid-emulated PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_definitions(llamahybrid-emulated PRIVATE GGML_BACKEND_SHARED GGML_BACKEND_BUILD)
target_link_libraries(llamahybrid-emulated PRIVATE ggml)

# Requests, schemas, flags and the server's drafting become part of llama.cpp's `common`.
file(GLOB chat_sources CONFIGURE_DEPENDS chat/*.cpp flags/*.cpp grammar/*.cpp speculative/*.cpp)
file(GLOB server_sources CONFIGURE_DEPENDS base/*.cpp server/*.cpp)
set(router_sources "${CMAKE_CURRENT_SOURCE_DIR}/server/router.cpp")  # llama.cpp has its router in a library apart
list(REMOVE_ITEM server_sources ${router_sources})
foreach (part chat server router)
    add_library(llamahybrid-${part} OBJECT ${${part}_sources})
    llamahybrid_target(llamahybrid-${part})
    set_target_properties(llamahybrid-${part} PROPERTIES CXX_VISIBILITY_PRESET default)
    target_include_directories(llamahybrid-${part} SYSTEM BEFORE PRIVATE "${LLAMA_DIR}/common")
    target_compile_definitions(llamahybrid-${part} PRIVATE LLAMA_SHARED GGML_SHARED)
endforeach()
foreach (part server router)
    target_include_directories(llamahybrid-${part} SYSTEM PRIVATE "${LLAMA_DIR}/tools/server" "${LLAMA_DIR}/tools/mtmd" "${LLAMA_DIR}/vendor")
endforeach()
target_sources(llama-common PRIVATE $<TARGET_OBJECTS:llamahybrid-chat>)
target_sources(server-context PRIVATE $<TARGET_OBJECTS:llamahybrid-server>)
target_compile_definitions(llamahybrid-router PRIVATE $<TARGET_PROPERTY:llama-common,INTERFACE_COMPILE_DEFINITIONS>)
target_sources(llama-server-impl PRIVATE $<TARGET_OBJECTS:llamahybrid-router>)
target_link_options(llama-common PUBLIC ${sanitize})

# Chat and sampling need llama.cpp's `common`, which libllama cannot link to.
file(GLOB bridge_sources CONFIGURE_DEPENDS bridge/*.cpp)
add_library(llamahybrid-bridge MODULE ${bridge_sources})
llamahybrid_target(llamahybrid-bridge)
target_include_directories(llamahybrid-bridge SYSTEM PRIVATE "${LLAMA_DIR}/common" "${LLAMA_DIR}/tools/mtmd")
target_compile_definitions(llamahybrid-bridge PRIVATE LLAMAHYBRID_BRIDGE)
target_link_libraries(llamahybrid-bridge PRIVATE llama-common mtmd)

set(LLAMAHYBRID_TARGETS llamahybrid-bridge llamahybrid-emulated PARENT_SCOPE)
