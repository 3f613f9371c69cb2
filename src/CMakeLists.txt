find_package(Threads REQUIRED)

add_library(qmill STATIC)
add_library(qmill::qmill ALIAS qmill)
target_include_directories(qmill PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_features(qmill PUBLIC cxx_std_20)

# What the library's own code, tests and bindings see beyond the public headers.
add_library(qmill_internal INTERFACE)
target_include_directories(qmill_internal INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(qmill_internal INTERFACE QMILL_HAS_CUDA=$<BOOL:${QMILL_HAS_CUDA}>)
target_link_libraries(qmill PRIVATE qmill_internal Threads::Threads qmill_json)

# Every source file of a layer belongs to the library.
foreach(layer IN ITEMS base args formats plan cpu runtime ops io models engine)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  target_sources(qmill PRIVATE ${sources})
endforeach()

if(QMILL_HAS_CUDA)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS cuda/*.cpp cuda/*.cu)
  target_sources(qmill PRIVATE ${sources})
  target_link_libraries(qmill PRIVATE CUDA::cudart_static)
endif()

# Quantizing gives the same bytes as the `gguf` package only if no multiply and add are fused.
set_source_files_properties(ops/quantize.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# Wide vectors never leave these files, so GCC's notes on how it passes them are noise.
set_source_files_properties(cpu/attention/kernels_portable.cpp cpu/matmul/kernels_portable.cpp
                            PROPERTIES COMPILE_OPTIONS -Wno-psabi)
