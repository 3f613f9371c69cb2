# A project of its own, because it needs Clang. The code that reads files and builds models is
# compiled again, instrumented. The ops come from an ordinary build, QMILL_LIBRARY.
cmake_minimum_required(VERSION 3.22)
project(qmill_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
include(${root}/cmake/json.cmake)

add_compile_options(-O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)

file(GLOB sources CONFIGURE_DEPENDS ${root}/src/io/*.cpp ${root}/src/models/*.cpp
     ${root}/src/engine/*.cpp)
add_library(instrumented OBJECT harness.cpp ${sources} ${root}/src/ops/grouped.cpp
            ${root}/src/ops/rope_frequencies.cpp)
target_include_directories(instrumented PUBLIC ${root}/include ${root}/src)
target_compile_definitions(instrumented PUBLIC QMILL_HAS_CUDA=0)
target_link_libraries(instrumented PUBLIC qmill_json ${QMILL_LIBRARY})

foreach(target IN ITEMS gguf safetensors config)
  add_executable(${target} ${target}.cpp)
  target_link_libraries(${target} PRIVATE instrumented)
endforeach()
