add_library(
  epifuse
  activations/names.cpp
  conv/norm_conv1d.cpp
  core/checks.cpp
  core/column_sums.cpp
  core/device.cpp
  core/views.cpp
  elementwise/cpu.cpp
  elementwise/elementwise.cpp
  elementwise/walk.cpp
  embedding/timestep_embedding.cpp
  gemm/gemm.cpp
  gemm/plan.cpp
  swoosh/swoosh.cpp)
add_library(epifuse::epifuse ALIAS epifuse)
target_compile_features(epifuse PUBLIC cxx_std_20)
target_include_directories(epifuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
if(BUILD_SHARED_LIBS)
  target_compile_definitions(epifuse PUBLIC EPIFUSE_SHARED)
endif()

# The settings of all code that includes the headers in this folder.
add_library(epifuse_internal INTERFACE)
target_include_directories(epifuse_internal INTERFACE . ../include)
target_compile_definitions(epifuse_internal INTERFACE EPIFUSE_BUILDING EPIFUSE_HAS_CUDA=$<BOOL:${EPIFUSE_HAS_CUDA}>
                                                      EPIFUSE_HAS_HOPPER=$<BOOL:${EPIFUSE_HAS_HOPPER}>)
if(NOT MSVC)
  # No fused multiply-adds, so that every instruction set gives the same bits. The other two let loops vectorise.
  set(host_options -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra -Wno-missing-field-initializers)
  target_compile_options(epifuse_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${host_options}>")
endif()
target_link_libraries(epifuse PRIVATE $<BUILD_INTERFACE:epifuse_internal>)

include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_LIBRARIES mvec)
check_cxx_source_compiles("__attribute__((target_clones(\"arch=x86-64-v4\", \"default\"))) int f() { return 0; }
                           int main() { return f(); }" EPIFUSE_HAS_LIBMVEC)
unset(CMAKE_REQUIRED_LIBRARIES)
if(EPIFUSE_HAS_LIBMVEC)
  target_compile_definitions(epifuse_internal INTERFACE EPIFUSE_HAS_LIBMVEC)
  target_link_libraries(epifuse PRIVATE mvec)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Else short vector loops become string instructions, which are slow to start.
    set_source_files_properties(elementwise/cpu.cpp PROPERTIES COMPILE_OPTIONS -fno-tree-loop-distribute-patterns)
  endif()
endif()

add_subdirectory(generate)

if(NOT EPIFUSE_HAS_CUDA)
  return()
endif()

# No fast-math and no flushing of subnormals: both change bits.
set(device_options -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all)
target_compile_options(epifuse_internal INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${device_options}>")
target_link_libraries(epifuse PRIVATE CUDA::cudart_static)

function(epifuse_kernels name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE epifuse_internal)
  target_sources(epifuse PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

epifuse_kernels(epifuse_kernels conv/convolution.cu conv/norm.cu copy/copy.cu core/column_sums.cu core/launch.cu
                embedding/gpu.cu swoosh/gpu.cu)
foreach(element float Half BFloat)
  epifuse_kernels(epifuse_elementwise_${element} elementwise/gpu.cu)
  target_compile_definitions(epifuse_elementwise_${element} PRIVATE EPIFUSE_ELEMENT=${element})
endforeach()

if(EPIFUSE_HAS_HOPPER)
  target_sources(epifuse PRIVATE gemm/tensor_map.cpp)
  foreach(element Half BFloat)
    set(target epifuse_gemm_${element})
    epifuse_kernels(${target} gemm/linear.cu gemm/linear_backward.cu gemm/multi_linear.cu)
    target_compile_definitions(${target} PRIVATE EPIFUSE_ELEMENT=${element})
    target_include_directories(${target} SYSTEM PRIVATE "${EPIFUSE_CUTLASS_INCLUDE}")
    # A spilled register fails the build.
    target_compile_options(${target} PRIVATE -gencode=arch=compute_90a,code=sm_90a -Xptxas=--warn-on-spills,--warning-as-error)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  endforeach()
endif()
