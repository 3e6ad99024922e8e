# One program a source file.
file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
foreach(source ${sources})
  get_filename_component(name "${source}" NAME_WE)
  add_executable(${name} "${source}")
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${name} PRIVATE headrace_static hwy::hwy ${headrace_fmt} benchmark::benchmark)
endforeach()
