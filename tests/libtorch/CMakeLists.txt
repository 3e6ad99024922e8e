cmake_minimum_required(VERSION 3.25)
project(headrace_libtorch_tests LANGUAGES CXX)

find_package(headrace REQUIRED COMPONENTS libtorch)
find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(libtorch_tests ${sources})
set_target_properties(libtorch_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(libtorch_tests PRIVATE ..)
target_compile_options(libtorch_tests PRIVATE -Wall -Wextra)
target_link_libraries(libtorch_tests PRIVATE headrace::libtorch GTest::gtest)
