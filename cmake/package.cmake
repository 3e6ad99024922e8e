# The package that find_package(headrace) finds.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(headrace_package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/headrace")

function(headrace_public_library target headers)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${headers}>"
                                              "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
endfunction()

# Releases keep the source interface, not the binary one, so each has a library name of its own.
function(headrace_install_component target headers)
  set_target_properties(${target} PROPERTIES VERSION ${PROJECT_VERSION} INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${target} EXPORT ${target}-targets)
  install(EXPORT ${target}-targets NAMESPACE headrace:: DESTINATION "${headrace_package_dir}")
  install(DIRECTORY "${headers}/" TYPE INCLUDE)
endfunction()

function(headrace_install_package)
  write_basic_package_version_file("${PROJECT_BINARY_DIR}/headrace-config-version.cmake" COMPATIBILITY AnyNewerVersion)
  install(FILES "${PROJECT_SOURCE_DIR}/cmake/headrace-config.cmake" "${PROJECT_BINARY_DIR}/headrace-config-version.cmake"
          DESTINATION "${headrace_package_dir}")
endfunction()
