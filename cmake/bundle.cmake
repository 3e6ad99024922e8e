# Installs `target` into a wheel's `destination`. Debian ships Highway as a shared library only, so a copy of it goes
# beside the target, where an $ORIGIN run path finds it.
function(headrace_install_in_wheel target destination)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${target} DESTINATION "${destination}")
  get_target_property(highway_type hwy::hwy TYPE)
  if(highway_type STREQUAL "SHARED_LIBRARY")
    install(FILES "$<TARGET_FILE:hwy::hwy>" DESTINATION "${destination}" RENAME "$<TARGET_SONAME_FILE_NAME:hwy::hwy>")
  endif()
endfunction()
