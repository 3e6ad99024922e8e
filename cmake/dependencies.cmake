# Each dependency comes from the system if it is there, and otherwise from a pinned release.
include(FetchContent)

set(headrace_system_packages "libhwy-dev libfmt-dev nlohmann-json3-dev libcli11-dev")
if(HEADRACE_TESTS)
  string(APPEND headrace_system_packages " libgtest-dev")
endif()
if(HEADRACE_BENCHMARKS)
  string(APPEND headrace_system_packages " libbenchmark-dev")
endif()

macro(headrace_require package minimum url)
  find_package(${package} ${minimum} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    # Downloaded here, because FetchContent's own failure cannot be caught to say what to install instead.
    set(archive "${PROJECT_BINARY_DIR}/downloads/${package}.tar.gz")
    string(TOUPPER ${package} upper)
    if(NOT EXISTS "${archive}" AND NOT FETCHCONTENT_SOURCE_DIR_${upper})
      message(STATUS "${package} is not installed: downloading ${url}")
      file(DOWNLOAD "${url}" "${archive}.part" STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
      list(GET status 0 failed)
      if(failed)
        message(FATAL_ERROR "${package} is not installed and could not be downloaded. On Debian or Ubuntu, run:\n"
                            "  sudo apt-get install ${headrace_system_packages}\n")
      endif()
      file(RENAME "${archive}.part" "${archive}")
    endif()
    FetchContent_Declare(${package} URL "${archive}" DOWNLOAD_EXTRACT_TIMESTAMP ON SYSTEM)
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # So that the dependencies' options yield to these variables.
foreach(unwanted HWY_ENABLE_TESTS HWY_ENABLE_EXAMPLES HWY_ENABLE_CONTRIB HWY_ENABLE_INSTALL FMT_INSTALL INSTALL_GTEST
                 BENCHMARK_ENABLE_TESTING BENCHMARK_ENABLE_INSTALL)
  set(${unwanted} OFF)
endforeach()

# Distributions ship it as a shared library.
if(HEADRACE_MANYLINUX)
  set(CMAKE_DISABLE_FIND_PACKAGE_hwy ON)
endif()
headrace_require(hwy 1.0.3 https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
headrace_require(fmt 9 https://github.com/fmtlib/fmt/archive/refs/tags/10.2.1.tar.gz)
headrace_require(nlohmann_json 3.11 https://github.com/nlohmann/json/archive/refs/tags/v3.11.3.tar.gz)
if(HEADRACE_PROGRAM)
  headrace_require(CLI11 2.1 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz)
endif()
if(HEADRACE_TESTS)
  headrace_require(GTest 1.12 https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
endif()
if(HEADRACE_BENCHMARKS)
  headrace_require(benchmark 1.7 https://github.com/google/benchmark/archive/refs/tags/v1.9.1.tar.gz)
endif()

find_package(Threads REQUIRED)
if(HEADRACE_OPENMP)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
endif()

# The compiled library builds faster, where it can be used.
if(HEADRACE_MANYLINUX OR CMAKE_CROSSCOMPILING)
  set(headrace_fmt fmt::fmt-header-only)
else()
  set(headrace_fmt fmt::fmt)
endif()
