# Programs, their plans and their kernels' source. None of it needs PyTorch or CUDA, and it is no part of the C++ API.
add_library(
  epifuse_generate STATIC EXCLUDE_FROM_ALL
  ../program/derive.cpp
  ../program/gradient_layouts.cpp
  ../program/layout.cpp
  ../program/program.cpp
  ../program/region.cpp
  ../program/region_backward.cpp
  evaluate.cpp
  index.cpp
  lower.cpp
  plan.cpp
  source.cpp
  tape.cpp
  threads.cpp)
target_link_libraries(epifuse_generate PRIVATE epifuse_internal)

# The text that every generated kernel starts with, as a string literal.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS folds.hpp prelude.cuh)
file(READ folds.hpp folds)
file(READ prelude.cuh prelude)
string(REPLACE "#include \"generate/folds.hpp\"" "${folds}" prelude "${prelude}")
file(CONFIGURE OUTPUT prelude.inc CONTENT "R\"cuda(@prelude@)cuda\"" @ONLY)
target_include_directories(epifuse_generate PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

# GCC 12 warns falsely of a literal plus a string.
set_source_files_properties(source.cpp PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
