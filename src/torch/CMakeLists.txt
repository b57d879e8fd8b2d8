# The operators, on PyTorch's stable ABI: one binary for PyTorch 2.10 and later, and for every Python.
set(torch_dir "${EPIFUSE_TORCH_DIR}")
if(NOT torch_dir)
  epifuse_python_package_dir(torch torch_dir)
endif()
find_library(EPIFUSE_TORCH_CPU torch_cpu HINTS "${torch_dir}/lib" NO_CACHE NO_CMAKE_FIND_ROOT_PATH REQUIRED)

add_library(
  epifuse_torch MODULE
  attention.cpp
  autocast.cpp
  call.cpp
  calls.cpp
  concatenation.cpp
  contiguous.cpp
  convolution_derivatives.cpp
  cross_entropy.cpp
  derivatives.cpp
  dropout.cpp
  eager.cpp
  elementwise.cpp
  facts.cpp
  failure.cpp
  form.cpp
  gather_derivatives.cpp
  layer.cpp
  mlp.cpp
  mlp_backward.cpp
  multi_linear.cpp
  norm_conv1d.cpp
  passes.cpp
  platform.cpp
  product.cpp
  product_derivatives.cpp
  programs.cpp
  recording.cpp
  replay.cpp
  route.cpp
  runner.cpp
  statistics.cpp
  swoosh.cpp
  timestep_embedding.cpp
  trials.cpp
  ../core/cache.cpp
  ../codegen/nvrtc.cpp)
target_include_directories(epifuse_torch SYSTEM PRIVATE "${torch_dir}/include")
target_compile_definitions(epifuse_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
if(EPIFUSE_HAS_HOPPER)
  list(APPEND EPIFUSE_ARCHITECTURES sm_90a)
endif()
list(JOIN EPIFUSE_ARCHITECTURES " " built)
set_source_files_properties(facts.cpp PROPERTIES COMPILE_DEFINITIONS EPIFUSE_ARCHITECTURES="${built}")
target_link_libraries(epifuse_torch PRIVATE epifuse epifuse_passes epifuse_codegen epifuse_internal "${EPIFUSE_TORCH_CPU}" ${CMAKE_DL_LIBS})
set_target_properties(epifuse_torch PROPERTIES PREFIX "lib" SKIP_BUILD_RPATH ON)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Only our own functions are exported, so that a C++ library linked in here stays apart from PyTorch's.
  target_link_options(epifuse_torch PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map"
                      LINKER:--allow-shlib-undefined)
endif()
install(TARGETS epifuse_torch DESTINATION epifuse)
