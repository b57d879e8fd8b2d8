#include "passes/match/match.hpp"

#include "passes/passes.hpp"

namespace epifuse::graph {

Value match(Graph& graph, const List& options) {
  Editor editor(graph, options.at(1).is_true(), static_cast<Backend>(options.at(2).integer()));
  note_ends(graph);
  rewrite_embeddings(editor);
  rewrite_convolutions(editor);
  rewrite_layers(editor, options.at(0).list());
  merge_linears(editor);
  if (editor.backend != Backend::inductor) {
    save_no_convolutions(editor);
    rewrite_cross_entropies(editor);
  }
  editor.finish();
  return {};
}

}  // namespace epifuse::graph
