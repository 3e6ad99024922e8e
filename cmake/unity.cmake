# Compiles each folder of a target's sources as one file. Most of the compiler's time goes to the same templates in every
# file, so that takes about a third of the time. Names in unnamed namespaces must therefore differ within a folder.
function(headrace_join_folders target)
  if(NOT HEADRACE_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  # Highway includes each of these several times by its own name.
  list(FILTER sources EXCLUDE REGEX "/simd_[a-z_]+\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${folder}")
  endforeach()
endfunction()
