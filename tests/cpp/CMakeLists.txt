find_package(GTest REQUIRED)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)

add_library(qmill_test_support STATIC ${support})
target_include_directories(qmill_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(qmill_test_support PUBLIC qmill qmill_internal GTest::gtest GTest::gmock)

# One program holds every test, because each would otherwise carry its own copy of the kernels.
add_executable(qmill_tests ${tests})
target_link_libraries(qmill_tests PRIVATE qmill_test_support GTest::gtest_main)
add_test(NAME qmill_tests COMMAND qmill_tests)
