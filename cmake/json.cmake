# Defines qmill_json: nlohmann_json from the system, or else from PyPI's package of that name.

add_library(qmill_json INTERFACE)
find_package(nlohmann_json 3.11 CONFIG QUIET)
if(nlohmann_json_FOUND)
  target_link_libraries(qmill_json INTERFACE nlohmann_json::nlohmann_json)
  return()
endif()

find_package(Python QUIET COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import nlohmann_json as j; print(j.__path__[0])"
                OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT package)
  message(FATAL_ERROR "nlohmann_json is missing: install Debian's nlohmann-json3-dev or PyPI's nlohmann-json")
endif()
target_include_directories(qmill_json SYSTEM INTERFACE ${package}/include)
