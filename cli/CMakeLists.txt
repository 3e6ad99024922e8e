file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(headrace_program ${sources})
set_target_properties(headrace_program PROPERTIES OUTPUT_NAME headrace)
headrace_join_folders(headrace_program)
target_link_libraries(headrace_program PRIVATE headrace_static CLI11::CLI11 ${headrace_fmt}
                                               nlohmann_json::nlohmann_json)
if(HEADRACE_MANYLINUX)
  target_link_libraries(headrace_program PRIVATE -l:libgomp.a)
endif()

# `headrace exec` finds this file from its own place, in the build tree as well as once it is installed.
set(site_file "${PROJECT_SOURCE_DIR}/python/headrace/enabling/site/sitecustomize.py")
set(site_folder share/headrace/site)
configure_file("${site_file}" "${PROJECT_BINARY_DIR}/${site_folder}/sitecustomize.py" COPYONLY)

if(SKBUILD)
  install(FILES "${site_file}" DESTINATION "${SKBUILD_DATA_DIR}/${site_folder}")
  install(TARGETS headrace_program DESTINATION "${SKBUILD_SCRIPTS_DIR}")
else()
  install(TARGETS headrace_program)
  install(FILES "${site_file}" DESTINATION "${site_folder}")
endif()
