# Decides whether, and for which GPUs, the CUDA kernels are built. nvcc makes fatbins and no host code, so any C++
# compiler, for any system, can build the rest.
# Sets EPIFUSE_HAS_HOPPER, EPIFUSE_AMPERE_CAPABILITIES, EPIFUSE_ARCHITECTURES and EPIFUSE_CUDA_MAJOR.

set(EPIFUSE_HAS_HOPPER OFF)
set(EPIFUSE_AMPERE_CAPABILITIES "")
set(EPIFUSE_ARCHITECTURES "")
set(EPIFUSE_CUDA_MAJOR 0)
set(capabilities "")

if(EPIFUSE_CUDA)
  set(EPIFUSE_NVCC "${CMAKE_CUDA_COMPILER}" "$ENV{CUDACXX}")
  list(FILTER EPIFUSE_NVCC INCLUDE REGEX ".")
  find_program(nvcc NAMES ${EPIFUSE_NVCC} nvcc PATHS ENV CUDA_PATH PATH_SUFFIXES bin NO_CACHE)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE release ERROR_QUIET)
  string(REGEX MATCH "release ([0-9]+)\\.([0-9]+)" release "${release}")
  set(release "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
  set(major "${CMAKE_MATCH_1}")
  if(NOT major)
    set(problem "no nvcc was found")
  elseif(release VERSION_LESS 12.8)
    set(problem "${nvcc} is of CUDA ${release}, which is older than 12.8")
  else()
    file(WRITE "${PROJECT_BINARY_DIR}/probe.cu" "__global__ void probe() {}")
    execute_process(COMMAND "${nvcc}" -std=c++20 -fatbin probe.cu WORKING_DIRECTORY "${PROJECT_BINARY_DIR}"
                    RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
    if(failed)
      set(problem "${nvcc} cannot compile, perhaps for want of a host compiler that it accepts:\n${output}")
    endif()
  endif()

  find_program(driver_tool nvidia-smi NO_CACHE)
  if(problem AND driver_tool)
    message(FATAL_ERROR "This machine has an NVIDIA driver, but the CUDA kernels cannot be built: ${problem}\n"
                        "Install a wheel of epifuse, which needs no compiler; or install the CUDA toolkit, 12.8 or "
                        "later, and name its nvcc in CUDACXX; or set EPIFUSE_CUDA=OFF to build for the CPU alone.")
  elseif(problem)
    message(WARNING "Building without the CUDA kernels: ${problem}")
  else()
    set(EPIFUSE_CUDA_MAJOR ${major})
    set(capabilities "${EPIFUSE_CUDA_ARCHS}")
  endif()
endif()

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

# Adds `name`, which is `source` compiled for each of ELEMENTS, to the images that src/driver/prebuilt.hpp lists.
function(epifuse_image name source)
  cmake_parse_arguments(PARSE_ARGV 2 the "" "" "ELEMENTS;FOR;OPTIONS")
  cmake_path(GET nvcc PARENT_PATH tools)
  find_program(bin2c bin2c HINTS "${tools}" REQUIRED NO_CACHE)
  list(TRANSFORM the_FOR REPLACE "^sm_(.*)" "-gencode=arch=compute_\\1,code=sm_\\1")
  list(TRANSFORM the_FOR REPLACE "^compute_.*" "-gencode=arch=\\0,code=\\0")
  set(type_float32 -DEPIFUSE_ELEMENT=float -DEPIFUSE_ELEMENT_BITS=32)
  set(type_float16 -DEPIFUSE_ELEMENT=Half -DEPIFUSE_ELEMENT_BITS=16)
  set(type_bfloat16 -DEPIFUSE_ELEMENT=BFloat -DEPIFUSE_ELEMENT_BITS=16)
  foreach(dtype IN LISTS the_ELEMENTS)
    string(MAKE_C_IDENTIFIER "${name}_${dtype}" symbol)
    set(file "${EPIFUSE_KERNELS_DIR}/${symbol}")
    if(EPIFUSE_KERNELS_DIR STREQUAL "${PROJECT_BINARY_DIR}/kernels")
      # No fast-math and no flushing of subnormals: both change bits.
      add_custom_command(
        OUTPUT "${file}.inc"
        COMMAND "${nvcc}" -fatbin -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all ${the_FOR} ${the_OPTIONS}
                ${type_${dtype}} "-I${PROJECT_SOURCE_DIR}/src" "-I${PROJECT_SOURCE_DIR}/include" -MD -MF "${file}.d"
                -MT "${file}.inc" -o "${file}.fatbin" "${CMAKE_CURRENT_SOURCE_DIR}/${source}"
        COMMAND "${bin2c}" --const --static --type longlong --padd 0,0,0,0,0,0,0 --name ${symbol} "${file}.fatbin" >
                "${file}.inc"
        DEPFILE "${file}.d"
        COMMENT "Compiling ${name} for ${dtype}"
        VERBATIM)
    endif()
    set_property(GLOBAL APPEND PROPERTY epifuse_image_files "${file}.inc")
    set_property(GLOBAL APPEND_STRING PROPERTY epifuse_image_includes "#include \"${file}.inc\"\n")
    set_property(GLOBAL APPEND_STRING PROPERTY epifuse_image_rows "{\"${name}\", DType::${dtype}, ${symbol}},\n")
  endforeach()
endfunction()

if(NOT capabilities)
  return()
endif()
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/kernels")
if(NOT EPIFUSE_KERNELS_DIR)
  set(EPIFUSE_KERNELS_DIR "${PROJECT_BINARY_DIR}/kernels")
endif()

# PTX serves later GPUs. That of sm_120 would not serve sm_110.
list(TRANSFORM capabilities PREPEND "sm_" OUTPUT_VARIABLE EPIFUSE_ARCHITECTURES)
list(GET capabilities -1 oldest_ptx)
if("100" IN_LIST capabilities)
  set(oldest_ptx 100)
endif()
list(APPEND EPIFUSE_ARCHITECTURES "compute_${oldest_ptx}")

set(EPIFUSE_AMPERE_CAPABILITIES ${capabilities})
list(FILTER EPIFUSE_AMPERE_CAPABILITIES INCLUDE REGEX "^(75|8.|90|12.)$")

if(EPIFUSE_HOPPER AND "90" IN_LIST capabilities)
  set(EPIFUSE_HAS_HOPPER ON)
  epifuse_python_package_dir(cutlass_library cutlass_package)
  find_path(EPIFUSE_CUTLASS_INCLUDE cute/arch/mma_sm90.hpp HINTS "${cutlass_package}/source/include"
            NO_CMAKE_FIND_ROOT_PATH)
  if(NOT EPIFUSE_CUTLASS_INCLUDE)
    message(FATAL_ERROR "The Hopper kernels need CUTLASS's headers. Run `pip install nvidia-cutlass`, "
                        "or set EPIFUSE_CUTLASS_INCLUDE, or set EPIFUSE_HOPPER=OFF.")
  endif()
endif()
