# Programs, their plans and their kernels' source. None of it needs PyTorch or CUDA, and it is no part of the C++ API.
add_library(
  epifuse_codegen STATIC EXCLUDE_FROM_ALL
  ../passes/derive.cpp
  ../passes/derive_norms.cpp
  ../passes/gradient_layouts.cpp
  ../ir/int.cpp
  ../ir/layout.cpp
  ../ir/program.cpp
  ../ir/region.cpp
  ../ir/region_backward.cpp
  ../ir/region_norms.cpp
  ../runtime/schedule.cpp
  evaluate.cpp
  index.cpp
  lower.cpp
  plan.cpp
  source.cpp
  tape.cpp
  threads.cpp)
target_link_libraries(epifuse_codegen PRIVATE epifuse_internal)

# The text that every generated kernel starts with, as a string literal.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS folds.hpp prelude.cuh)
file(READ folds.hpp folds)
file(READ prelude.cuh prelude)
string(REPLACE "#include \"codegen/folds.hpp\"" "${folds}" prelude "${prelude}")
file(CONFIGURE OUTPUT prelude.inc CONTENT "R\"cuda(@prelude@)cuda\"" @ONLY)
target_include_directories(epifuse_codegen PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

# GCC 12 warns falsely of a literal plus a string.
set_source_files_properties(source.cpp PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
