find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# STABLE_ABI takes effect only in a wheel, and from Python 3.12 on.
nanobind_add_module(_engine STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_engine PRIVATE headrace_static)
# Otherwise the engine's copies of fmt, Highway or a static C++ library could be mixed with others in the process.
target_link_options(_engine PRIVATE LINKER:--exclude-libs,ALL)
headrace_join_folders(_engine)

if(SKBUILD)
  install(TARGETS _engine DESTINATION headrace)
else()
  # In a checkout the extension and its type stub go straight into the package.
  set(package "${PROJECT_SOURCE_DIR}/python/headrace")
  set_target_properties(_engine PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
  nanobind_add_stub(_engine_stub MODULE headrace._engine OUTPUT "${package}/_engine.pyi"
                    PYTHON_PATH "${PROJECT_SOURCE_DIR}/python" DEPENDS _engine)
endif()
