set(halves float16 bfloat16)
if(EPIFUSE_ARCHITECTURES)
  foreach(name conv/convolution conv/norm elementwise/flat elementwise/gpu swoosh/gpu)
    epifuse_image(${name} kernels/${name}.cu ELEMENTS float32 ${halves} FOR ${EPIFUSE_ARCHITECTURES})
  endforeach()
  epifuse_image(copy/copy kernels/copy/copy.cu ELEMENTS ${halves} FOR ${EPIFUSE_ARCHITECTURES})
  epifuse_image(loss/cross_entropy kernels/loss/cross_entropy.cu ELEMENTS ${halves} FOR ${EPIFUSE_ARCHITECTURES})
  epifuse_image(statistics/channels kernels/statistics/channels.cu ELEMENTS bfloat16 FOR ${EPIFUSE_ARCHITECTURES})
  epifuse_image(core/column_sums core/column_sums.cu ELEMENTS float32 FOR ${EPIFUSE_ARCHITECTURES})
  foreach(name dropout/mask embedding/gpu)
    epifuse_image(${name} kernels/${name}.cu ELEMENTS float32 FOR ${EPIFUSE_ARCHITECTURES})
  endforeach()
endif()

list(TRANSFORM EPIFUSE_AMPERE_CAPABILITIES PREPEND "sm_" OUTPUT_VARIABLE for_float16)
set(for_bfloat16 ${for_float16})
list(REMOVE_ITEM for_bfloat16 sm_75)
foreach(job plain gated multi backward)
  set(options -Xptxas=--warn-on-spills)
  if(release VERSION_EQUAL 13.0) # with the compiler that the tilings were fitted to, a spill fails the build
    list(APPEND options -Xptxas=--warning-as-error)
  endif()
  if(NOT job STREQUAL backward)
    list(APPEND options -DEPIFUSE_MODE=${job})
  endif()
  if(EPIFUSE_HAS_HOPPER)
    epifuse_image(gemm/hopper_${job} kernels/gemm/kernels.cu ELEMENTS ${halves} FOR sm_90a
                  OPTIONS ${options} -DEPIFUSE_HOPPER -isystem "${EPIFUSE_CUTLASS_INCLUDE}")
  endif()
  foreach(dtype IN LISTS halves)
    if(for_${dtype})
      epifuse_image(gemm/ampere_${job} kernels/gemm/kernels.cu ELEMENTS ${dtype} FOR ${for_${dtype}}
                    OPTIONS ${options} -DEPIFUSE_AMPERE)
    endif()
  endforeach()
endforeach()

get_property(image_files GLOBAL PROPERTY epifuse_image_files)
get_property(includes GLOBAL PROPERTY epifuse_image_includes)
get_property(rows GLOBAL PROPERTY epifuse_image_rows)
configure_file(driver/images.cpp.in images.cpp @ONLY)
set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/images.cpp" PROPERTIES OBJECT_DEPENDS "${image_files}")
add_custom_target(kernels DEPENDS ${image_files})

add_library(
  epifuse
  kernels/activations/names.cpp
  kernels/conv/norm_conv1d.cpp
  kernels/copy/copy.cpp
  core/checks.cpp
  core/column_sums.cpp
  core/views.cpp
  driver/driver.cpp
  driver/gpu.cpp
  driver/graph.cpp
  driver/library.cpp
  driver/prebuilt.cpp
  kernels/elementwise/cpu.cpp
  kernels/elementwise/elementwise.cpp
  kernels/elementwise/launch.cpp
  kernels/elementwise/walk.cpp
  kernels/embedding/timestep_embedding.cpp
  kernels/gemm/gemm.cpp
  kernels/gemm/launch.cpp
  kernels/gemm/plan.cpp
  kernels/swoosh/swoosh.cpp
  "${CMAKE_CURRENT_BINARY_DIR}/images.cpp")
add_library(epifuse::epifuse ALIAS epifuse)
target_compile_features(epifuse PUBLIC cxx_std_20)
target_include_directories(epifuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
if(BUILD_SHARED_LIBS)
  target_compile_definitions(epifuse PUBLIC EPIFUSE_SHARED)
endif()
set_source_files_properties(driver/gpu.cpp PROPERTIES COMPILE_DEFINITIONS EPIFUSE_CUDA_MAJOR=${EPIFUSE_CUDA_MAJOR})
list(TRANSFORM EPIFUSE_AMPERE_CAPABILITIES APPEND "," OUTPUT_VARIABLE built)
list(JOIN built "" built)
set_source_files_properties(
  kernels/gemm/gemm.cpp PROPERTIES COMPILE_DEFINITIONS
                           "EPIFUSE_HAS_HOPPER=$<BOOL:${EPIFUSE_HAS_HOPPER}>;EPIFUSE_AMPERE_CAPABILITIES=${built}")

# The settings of all code that includes the headers in this folder.
add_library(epifuse_internal INTERFACE)
target_include_directories(epifuse_internal INTERFACE . ../include)
target_compile_definitions(epifuse_internal INTERFACE EPIFUSE_BUILDING NOMINMAX)
if(NOT MSVC)
  # No fused multiply-adds, so that every instruction set gives the same bits. The next two let loops vectorise.
  target_compile_options(epifuse_internal INTERFACE -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra
                                                    -Wno-missing-field-initializers)
endif()
target_link_libraries(epifuse PRIVATE $<BUILD_INTERFACE:epifuse_internal> ${CMAKE_DL_LIBS})

# GCC would make short vector loops into string instructions, which are slow to start. Clang's `flatten` goes only one
# call deep, and what it leaves would run on the oldest instruction set.
set(vectorised $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>
               "$<$<CXX_COMPILER_ID:Clang,AppleClang>:-mllvm;-inline-threshold=100000>")
set_source_files_properties(kernels/elementwise/cpu.cpp kernels/embedding/timestep_embedding.cpp
                            kernels/swoosh/swoosh.cpp
                            PROPERTIES COMPILE_OPTIONS "${vectorised}")

add_subdirectory(codegen)
add_subdirectory(passes)
