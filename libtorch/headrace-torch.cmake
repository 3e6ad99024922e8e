# PyPI's PyTorch is a CUDA build, whose own CMake package stops unless the CUDA toolkit is installed. The adapter needs
# nothing of the toolkit. So in that case, and in no other, this defines the target `torch` itself.
function(headrace_find_torch_without_toolkit)
  find_path(headrace_package TorchConfig.cmake PATHS ${Torch_DIR} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
            PATH_SUFFIXES Torch share/cmake/Torch NO_DEFAULT_PATH NO_CACHE)
  get_filename_component(root "${headrace_package}/../../.." ABSOLUTE)
  if(TARGET torch OR NOT headrace_package OR NOT EXISTS "${root}/lib/libtorch_cuda.so")
    return()
  endif()
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_FOUND)
    return()
  endif()

  set(headers "${root}/include" "${root}/include/torch/csrc/api/include")
  add_library(torch INTERFACE IMPORTED)
  target_include_directories(torch INTERFACE ${headers})
  target_compile_definitions(torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  # Programs call nothing in libtorch.so, but exported regions expect it to be loaded.
  target_link_libraries(torch INTERFACE -Wl,--no-as-needed "${root}/lib/libtorch.so" -Wl,--as-needed
                                        "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so")

  include("${headrace_package}/TorchConfigVersion.cmake")
  set(Torch_VERSION "${PACKAGE_VERSION}" PARENT_SCOPE)
  set(TORCH_INSTALL_PREFIX "${root}" PARENT_SCOPE)
  set(TORCH_INCLUDE_DIRS "${headers}" PARENT_SCOPE)
endfunction()
