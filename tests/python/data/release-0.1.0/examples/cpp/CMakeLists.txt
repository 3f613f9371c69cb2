# cmake -S examples/cpp -B build-example -DCMAKE_PREFIX_PATH=<where qmill is installed>
cmake_minimum_required(VERSION 3.22)
project(qmill_example LANGUAGES CXX)

find_package(qmill 0.1 REQUIRED)

foreach(name IN ITEMS generate multiply)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE qmill::qmill)
endforeach()
