include(headrace-torch.cmake)
headrace_find_torch_without_toolkit()
if(NOT TARGET torch OR NOT Torch_VERSION)
  find_package(Torch 2.11 QUIET)
endif()
if(NOT Torch_VERSION VERSION_GREATER_EQUAL 2.11)
  message(FATAL_ERROR "HEADRACE_LIBTORCH needs LibTorch 2.11 or later. For the one inside the torch wheel, add:\n"
                      "  -DCMAKE_PREFIX_PATH=$(python -c 'import torch; print(torch.utils.cmake_prefix_path)')\n")
endif()
# Gloo itself is inside LibTorch. Its wheel leaves out the headers that c10d's own include, so the system's stand in.
find_path(HEADRACE_GLOO_HEADERS gloo/algorithm.h HINTS ${TORCH_INCLUDE_DIRS})
if(NOT HEADRACE_GLOO_HEADERS)
  message(FATAL_ERROR "HEADRACE_LIBTORCH needs Gloo's headers. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install libgloo-dev\n")
endif()

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
add_library(headrace_libtorch SHARED ${sources})
add_library(headrace::libtorch ALIAS headrace_libtorch)
# Reading LibTorch's headers takes far longer than the sources do, so it is done once.
set_target_properties(headrace_libtorch PROPERTIES EXPORT_NAME libtorch UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(headrace_libtorch PRIVATE USE_C10D_GLOO USE_DISTRIBUTED)
target_include_directories(headrace_libtorch SYSTEM PRIVATE "${HEADRACE_GLOO_HEADERS}")
target_link_libraries(headrace_libtorch PUBLIC headrace torch)
headrace_public_library(headrace_libtorch "${CMAKE_CURRENT_SOURCE_DIR}/include")

headrace_install_component(headrace_libtorch "${CMAKE_CURRENT_SOURCE_DIR}/include")
configure_file(headrace-libtorch.cmake.in headrace-libtorch.cmake @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/headrace-libtorch.cmake" headrace-torch.cmake DESTINATION "${headrace_package_dir}")
