// What inference and training share, as they cut a graph into programs.
#pragma once

#include "passes/history.hpp"

namespace epifuse::graph {

// PyTorch must make these, so that autograd knows what they are views of. Of a view that a node outside reads,
// `matters` says whether that is so.
Nodes views_seen_outside(Graph& graph, const Nodes& nodes, const std::function<bool(Node*)>& matters);

// Whether it takes one of another node's tensors.
inline bool is_item(Graph& graph, Node* node) {
  return node->name == "getitem" && node->first().node() != nullptr && graph.holds("is_list", node->first().node()) &&
         graph.holds("fits", node);
}

// Moves each item to just after the node that it takes from.
void gather_items(Graph& graph);

inline Nodes outputs_of(const Nodes& inside) {
  return those_of(inside, [&](const Node* node) { return is_read_outside(node, inside); });
}

// `made` is a program's call, and an item for each of `results`. Those that are `inside` give way to their items, and
// all that is inside is erased. Returns the items.
Nodes put_call(Graph& graph, const Nodes& made, const Nodes& results, const Nodes& inside);

}  // namespace epifuse::graph
