file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(headrace_program ${sources})
set_target_properties(headrace_program PROPERTIES OUTPUT_NAME headrace)
target_link_libraries(headrace_program PRIVATE headrace_static CLI11::CLI11 ${headrace_fmt}
                                               nlohmann_json::nlohmann_json)

if(SKBUILD)
  headrace_install_in_wheel(headrace_program "${SKBUILD_SCRIPTS_DIR}")
else()
  set_target_properties(headrace_program PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS headrace_program)
endif()
