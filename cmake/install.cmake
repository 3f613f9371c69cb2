# The shared library and the package for `find_package(qmill)`.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Exports what the public headers declare: each function and class that starts a line there.
file(GLOB headers CONFIGURE_DEPENDS include/qmill/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
set(patterns "")
foreach(header IN LISTS headers)
  file(STRINGS ${header} lines REGEX "^[A-Za-z]")
  foreach(line IN LISTS lines)
    if(line MATCHES "^(class|struct) ([A-Za-z0-9]+)")
      string(LENGTH ${CMAKE_MATCH_2} length)
      list(APPEND patterns "_ZN5qmill${length}${CMAKE_MATCH_2}*" "_ZNK5qmill${length}${CMAKE_MATCH_2}*"
           "_ZT?N5qmill${length}${CMAKE_MATCH_2}E")
    elseif(line MATCHES "^[^(=]+ ([a-z0-9_]+)\\(")
      string(LENGTH ${CMAKE_MATCH_1} length)
      list(APPEND patterns "_ZN5qmill${length}${CMAKE_MATCH_1}*")
    endif()
  endforeach()
endforeach()
list(JOIN patterns ";\n    " exported)
set(script ${PROJECT_BINARY_DIR}/exports.map)
# `ls` is operator<<.
file(CONFIGURE OUTPUT ${script} CONTENT "{\n  global:\n    _ZN5qmillls*;\n    ${exported};\n  local: *;\n};\n")

add_library(qmill_shared SHARED $<TARGET_OBJECTS:qmill>)
set_target_properties(qmill_shared PROPERTIES
  OUTPUT_NAME qmill EXPORT_NAME qmill LINKER_LANGUAGE CXX LINK_DEPENDS ${script}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(qmill_shared INTERFACE cxx_std_20)
target_link_libraries(qmill_shared PRIVATE qmill)
target_link_options(qmill_shared PRIVATE LINKER:--version-script=${script} LINKER:--no-undefined)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/qmill)
install(TARGETS qmill_shared EXPORT qmill INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/qmill TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT qmill FILE qmillConfig.cmake NAMESPACE qmill:: DESTINATION ${package_dir})
write_basic_package_version_file(qmillConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/qmillConfigVersion.cmake DESTINATION ${package_dir})
