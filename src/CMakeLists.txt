file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(headrace_objects OBJECT ${sources})
target_include_directories(headrace_objects PRIVATE "${PROJECT_SOURCE_DIR}/include" "${CMAKE_CURRENT_SOURCE_DIR}")
headrace_join_folders(headrace_objects)
set_source_files_properties(base/version.cpp PROPERTIES COMPILE_DEFINITIONS HEADRACE_VERSION="${PROJECT_VERSION}")

# Sanitizers double the compiler's time, and only the kernels are too slow to test without optimising.
if(HEADRACE_SANITIZE)
  target_precompile_headers(headrace_objects PRIVATE ${headrace_common_headers})
  file(GLOB_RECURSE kernels kernels/*.cpp)
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
endif()

# The shared library is the one that is installed, so that its users need none of its dependencies' packages. The
# program, the extension and the tests take the static one, and so stand alone.
add_library(headrace SHARED $<TARGET_OBJECTS:headrace_objects>)
add_library(headrace_static STATIC $<TARGET_OBJECTS:headrace_objects>)
add_library(headrace::headrace ALIAS headrace)
foreach(target headrace_objects headrace headrace_static)
  target_link_libraries(${target} PRIVATE hwy::hwy ${headrace_fmt} nlohmann_json::nlohmann_json Threads::Threads
                                          ${CMAKE_DL_LIBS})
endforeach()
if(HEADRACE_OPENMP)
  target_link_libraries(headrace_objects PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(headrace PRIVATE OpenMP::OpenMP_CXX)
  # A wheel with a runtime of its own would have a second team of threads, which would spin on the cores that PyTorch's
  # need. So there the extension names none, and gets the functions from the one that PyTorch has loaded.
  if(NOT HEADRACE_MANYLINUX)
    target_link_libraries(headrace_static PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()
headrace_public_library(headrace_static "${PROJECT_SOURCE_DIR}/include")
headrace_public_library(headrace "${PROJECT_SOURCE_DIR}/include")

if(SKBUILD)
  set_target_properties(headrace PROPERTIES EXCLUDE_FROM_ALL ON)
else()
  headrace_install_component(headrace "${PROJECT_SOURCE_DIR}/include")
  headrace_install_package()
endif()
