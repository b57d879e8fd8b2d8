# Dynamo's graph, and the passes that make programs of it. They run once for a capture, so they are built for size.
add_library(
  epifuse_passes STATIC EXCLUDE_FROM_ALL
  ../ir/graph.cpp
  ../ir/value.cpp
  casts.cpp
  chains.cpp
  cutting.cpp
  history.cpp
  joining.cpp
  match/activations.cpp
  match/convolutions.cpp
  match/editor.cpp
  match/embeddings.cpp
  match/epilogues.cpp
  match/layers.cpp
  match/linears.cpp
  match/losses.cpp
  match/match.cpp
  saving.cpp
  span.cpp)
target_link_libraries(epifuse_passes PRIVATE epifuse_codegen epifuse_internal)
if(NOT MSVC)
  target_compile_options(epifuse_passes PRIVATE -Os)
endif()
