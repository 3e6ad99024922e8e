# A toolchain file for building on Debian for aarch64. The headers of fmt and nlohmann/json serve any processor.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
file(GLOB fmt_DIR /usr/lib/*/cmake/fmt)
set(FETCHCONTENT_SOURCE_DIR_HWY "${CMAKE_CURRENT_LIST_DIR}/../build/highway")
set(FETCHCONTENT_SOURCE_DIR_GTEST /usr/src/googletest)
