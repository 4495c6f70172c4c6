cmake_minimum_required(VERSION 3.21)
project(llamahybrid NONE)

include(cmake/compiler.cmake)
enable_language(C CXX)
include(cmake/upstream.cmake)
add_subdirectory(llamahybrid/csrc)
include(cmake/install.cmake)
