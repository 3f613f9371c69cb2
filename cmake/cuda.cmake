# Turns QMILL_CUDA_ARCHS into QMILL_HAS_CUDA and the compiler's flags.

set(archs ${QMILL_CUDA_ARCHS})
if(archs STREQUAL "auto")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE found ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" archs "${found}")
  list(TRANSFORM archs REPLACE "\\." "")
  list(FILTER archs EXCLUDE REGEX "^([1-6].|7[0-4])$")
  list(REMOVE_DUPLICATES archs)
  if(archs)
    include(CheckLanguage)
    check_language(CUDA)
    if(NOT CMAKE_CUDA_COMPILER)
      message(WARNING "Found a GPU but no nvcc: put the CUDA toolkit on PATH to use it")
      set(archs "")
    endif()
  endif()
endif()

if(NOT archs OR archs STREQUAL "none")
  set(QMILL_HAS_CUDA OFF)
  message(STATUS "qmill: building for the CPU alone")
  return()
endif()

if(";${archs};" MATCHES ";([1-6].|7[0-4])(-ptx)?;")
  message(FATAL_ERROR "QMILL_CUDA_ARCHS has ${CMAKE_MATCH_1}, and qmill needs 75 (Turing) or later")
endif()

set(QMILL_HAS_CUDA ON)
# Code for compute capability 9.0 is taken to have wgmma, which only the 90a target gives.
list(TRANSFORM archs REPLACE "^90(-ptx)?$" "90a\\1")
message(STATUS "qmill: building for the CPU and CUDA ${archs}")

set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
find_package(CUDAToolkit 12.5 REQUIRED)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # These do not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

set(QMILL_CUDA_FLAGS --expt-relaxed-constexpr -Xcompiler=-Wall -Xptxas=-warn-spills)
foreach(arch IN LISTS archs)
  if(arch MATCHES "^(.+)-ptx$")
    list(APPEND QMILL_CUDA_FLAGS -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
  else()
    list(APPEND QMILL_CUDA_FLAGS -gencode=arch=compute_${arch},code=sm_${arch})
  endif()
endforeach()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${QMILL_CUDA_FLAGS}>")
