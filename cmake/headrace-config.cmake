# Defines headrace::headrace, and headrace::libtorch if that component was installed and its LibTorch is still there.
include("${CMAKE_CURRENT_LIST_DIR}/headrace-targets.cmake")
set(headrace_headrace_FOUND TRUE)

set(headrace_libtorch_FOUND FALSE)
if(NOT headrace_FIND_COMPONENTS OR "libtorch" IN_LIST headrace_FIND_COMPONENTS)
  include("${CMAKE_CURRENT_LIST_DIR}/headrace-libtorch.cmake" OPTIONAL)
endif()

foreach(headrace_component IN LISTS headrace_FIND_COMPONENTS)
  if(headrace_FIND_REQUIRED_${headrace_component} AND NOT headrace_${headrace_component}_FOUND)
    set(headrace_FOUND FALSE)
    string(CONCAT headrace_NOT_FOUND_MESSAGE
           "This headrace has no component '${headrace_component}' that can be used. For 'libtorch', build it with "
           "-DHEADRACE_LIBTORCH=ON, and put the same LibTorch on CMAKE_PREFIX_PATH there and here.")
  endif()
endforeach()
