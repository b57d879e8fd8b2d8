#include "kernels/loss/cross_entropy.hpp"
#include "passes/match/match.hpp"

namespace epifuse::graph {
namespace {

bool is_plain(const Arguments& call) {
  return call["weight"].is_none() && call["size_average"].is_none() && call["reduce"].is_none() &&
         call["label_smoothing"] == 0;
}

void rewrite_cross_entropy(Editor& editor, Node* node) {
  const auto call = read(node, "cross_entropy");
  if (!call || !is_plain(*call)) return;
  Nodes nodes{node, (*call)["input"].node()};
  while (is_named(nodes.back(), {"view", "reshape", "flatten", "contiguous"}))
    nodes.push_back(nodes.back()->first().node());
  const Value logits = is_named(nodes.back(), {"float", "to"}) ? nodes.back()->first() : Value();
  const Example *x = example_of(logits), *rows = example_of((*call)["input"]), *targets = example_of((*call)["target"]);
  if (x == nullptr || rows == nullptr || targets == nullptr || x->rank() == 0 || rows->rank() != 2) return;
  if (!is_half(x->dtype) || rows->dtype != "float32" || targets->dtype != "int64") return;
  const auto* classes = rows->size(1).as<std::int64_t>();
  if (classes == nullptr || *classes < cuda::CrossEntropy::kLeastClasses || x->size(-1) != *classes) return;
  if (x->device != rows->device || x->device != targets->device) return;
  const Rewrite rewrite{"cross_entropy", std::to_string(*classes) + " classes",
                        editor.graph.holds("has_eagers_loss", logits.node())};
  const List arguments{logits, (*call)["target"], (*call)["ignore_index"], (*call)["reduction"]};
  if (editor.allows(rewrite, nodes)) editor.replace(rewrite, nodes, {"cross_entropy", arguments});
}

}  // namespace

void rewrite_cross_entropies(Editor& editor) {
  for (Node* node : editor.graph.nodes()) rewrite_cross_entropy(editor, node);
}

}  // namespace epifuse::graph
