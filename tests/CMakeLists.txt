file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
# The adapter's tests are a project of their own, on the installed package.
list(FILTER sources EXCLUDE REGEX "/tests/libtorch/")
if(CMAKE_CROSSCOMPILING)  # An emulator is slow, and only these depend on the processor.
  list(FILTER sources INCLUDE REGEX "/tests/(kernels|formats)/")
endif()
add_executable(engine_tests ${sources})
target_include_directories(engine_tests PRIVATE "${PROJECT_SOURCE_DIR}/src" "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(engine_tests PRIVATE headrace_static hwy::hwy ${headrace_fmt} nlohmann_json::nlohmann_json
                                           GTest::gtest_main)
set_source_files_properties(fuzz/corpus_test.cpp gguf/model_test.cpp PROPERTIES
                            COMPILE_DEFINITIONS HEADRACE_FUZZ_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/corpus")
# Optimising the tests themselves would take longer than running them.
target_compile_options(engine_tests PRIVATE -O0)
if(HEADRACE_SANITIZE)
  target_precompile_headers(engine_tests PRIVATE ${headrace_common_headers} <gtest/gtest.h> <random> <fstream>)
endif()
add_test(NAME engine COMMAND engine_tests)
