# Decides whether, and for which GPUs, the CUDA kernels are built.
# Sets EPIFUSE_HAS_CUDA, EPIFUSE_HAS_HOPPER and EPIFUSE_ARCHITECTURES.

set(EPIFUSE_HAS_CUDA OFF)
set(EPIFUSE_HAS_HOPPER OFF)
set(EPIFUSE_ARCHITECTURES "")

if(EPIFUSE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT EPIFUSE_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(WARNING "Building without the CUDA kernels: no nvcc was found, or EPIFUSE_CUDA is off.")
  return()
endif()

set(capabilities "${EPIFUSE_CUDA_ARCHS}")
if(capabilities STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE capabilities
                  RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "EPIFUSE_CUDA_ARCHS is native, but nvidia-smi finds no GPU.")
  endif()
endif()
string(REPLACE "." "" capabilities "${capabilities}")
string(REGEX MATCHALL "[0-9]+" capabilities "${capabilities}")
list(REMOVE_DUPLICATES capabilities)
list(SORT capabilities COMPARE NATURAL)

list(TRANSFORM capabilities APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(TRANSFORM capabilities PREPEND "sm_" OUTPUT_VARIABLE EPIFUSE_ARCHITECTURES)
list(GET capabilities -1 newest)
list(APPEND CMAKE_CUDA_ARCHITECTURES "${newest}-virtual") # PTX, for later GPUs
list(APPEND EPIFUSE_ARCHITECTURES "compute_${newest}")

enable_language(CUDA)
# Else a runtime of another release in a system folder is linked in place of this compiler's own.
list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
find_package(CUDAToolkit 12.8 REQUIRED)
set(EPIFUSE_HAS_CUDA ON)

if(EPIFUSE_HOPPER AND "90" IN_LIST capabilities)
  set(EPIFUSE_HAS_HOPPER ON)
  list(APPEND EPIFUSE_ARCHITECTURES "sm_90a")
  epifuse_python_package_dir(cutlass_library cutlass_package)
  find_path(EPIFUSE_CUTLASS_INCLUDE cute/arch/mma_sm90.hpp HINTS "${cutlass_package}/source/include")
  if(NOT EPIFUSE_CUTLASS_INCLUDE)
    message(FATAL_ERROR "The Hopper kernels need CUTLASS's headers. Run `pip install nvidia-cutlass`, "
                        "or set EPIFUSE_CUTLASS_INCLUDE, or set EPIFUSE_HOPPER=OFF.")
  endif()
endif()
list(JOIN EPIFUSE_ARCHITECTURES " " EPIFUSE_ARCHITECTURES)
