# Puts llama.cpp's web page where its build looks for one to embed in the server.

set(LLAMAHYBRID_WEB_PAGE AUTO CACHE STRING "Build the server's web page, with Node.js: ON, OFF or AUTO")
set(embedded "${LLAMA_DIR}/ui/apps/chat/dist")
if (NOT LLAMAHYBRID_WEB_PAGE)
    file(REMOVE_RECURSE "${embedded}")
elseif (NOT LLAMAHYBRID_PLUGIN)
    message(STATUS "Looking for the server's web page; Node.js takes a few minutes to build it")
    execute_process(COMMAND "${Python_EXECUTABLE}" -m buildsystem.web_page WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
        RESULT_VARIABLE failed OUTPUT_VARIABLE built ERROR_VARIABLE reason OUTPUT_STRIP_TRAILING_WHITESPACE)
    if (NOT failed)
        file(COPY "${PROJECT_SOURCE_DIR}/${built}/" DESTINATION "${embedded}")
    elseif (LLAMAHYBRID_WEB_PAGE STREQUAL "AUTO")
        message(STATUS "The server will have no web page: ${reason}")
    else()
        message(FATAL_ERROR "Cannot build the server's web page: ${reason}")
    endif()
endif()
