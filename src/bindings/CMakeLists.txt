# The shared library that the Python package loads. It speaks tvm-ffi's ABI and never Python's.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
                OUTPUT_VARIABLE tvm_ffi_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT tvm_ffi_DIR)
  message(FATAL_ERROR "The bindings need apache-tvm-ffi: ${Python_EXECUTABLE} -m pip install apache-tvm-ffi")
endif()
find_package(tvm_ffi CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(qmill_ffi MODULE ${sources})
target_link_libraries(qmill_ffi PRIVATE qmill qmill_internal qmill_json tvm_ffi::header tvm_ffi::shared)
# Nothing but the entry points is exported, so our CUDA runtime cannot clash with Torch's.
set_target_properties(qmill_ffi PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_options(qmill_ffi PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

install(TARGETS qmill_ffi LIBRARY DESTINATION qmill COMPONENT python EXCLUDE_FROM_ALL)
