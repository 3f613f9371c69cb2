cmake_minimum_required(VERSION 3.22)
project(qmill VERSION 0.1.0 LANGUAGES CXX)

set(QMILL_CUDA_ARCHS "auto" CACHE STRING
    "GPUs to build for: auto (those found, if any), none, or a list such as 80;90a;80-ptx")
option(QMILL_BUILD_TESTS "Build the C++ tests" OFF)
option(QMILL_WERROR "Make warnings errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(QMILL_CCACHE ccache)
if(QMILL_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${QMILL_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${QMILL_CCACHE})
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>")
if(QMILL_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>")
endif()

include(cmake/cuda.cmake)
add_subdirectory(src)

if(QMILL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
