// What autograd's graph is like in eager, so that a node of ours can be made to pass for the nodes that it replaces.
#pragma once

#include "ir/graph.hpp"

namespace epifuse::graph {

// A node's ends are the values that others get hold of, and from which a backward pass would come to it. Only values
// with the same ends may come from one node. Else a pass would run, and free, what eager's leaves alone.
void note_ends(Graph& graph);

// Knows the memory that may be edited before backward: by the graph, or by whoever else can reach it.
class Exposure {
 public:
  explicit Exposure(Graph& graph);

  [[nodiscard]] bool reaches(const Node* value, const Node* after) const;
  // Whether a node in place of `nodes` must not save this value: it may be edited, and eager would not mind.
  [[nodiscard]] bool endangers(const Node* value, const Nodes& nodes, const Node* after) const;

 private:
  Graph* graph_;
  std::map<Memory, const Node*> until_;
};

}  // namespace epifuse::graph
