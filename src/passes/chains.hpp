// In a graph that trains, each chain of operators between two of PyTorch's calls becomes a program with a derivative.
//
// A chain runs as late as it can, beside its reader. Views that others see stay PyTorch's: autograd must know of them.
#pragma once

#include "passes/saving.hpp"

namespace epifuse::graph {

// A node of ours costs the host about what this many of PyTorch's do. Two pay on a large tensor.
inline constexpr int kLeastLaunches = 5;

class Chainer {
 public:
  // A tensor of `large` elements keeps a GPU busy.
  Chainer(Graph& graph, const Exposure& exposure, std::int64_t large, bool at_any_size);

  void run();
  // After that, for nodes that follow one another, and that nobody must know to be views.
  void chain(const Nodes& nodes) { replace(nodes, {}, graph_.after(nodes.back()), -1); }

  bool has_rule(Node* node);

 private:
  // Moves these, and the waiting nodes that they need, to this place: as a chain if that pays.
  void provide(const Nodes& wanted, Node* before);
  [[nodiscard]] Nodes waiting_for(Nodes wanted) const;
  bool is_worth_it(const Nodes& nodes);
  bool replace(const Nodes& nodes, const Nodes& views, Node* before, int era);
  Nodes later_readers(const Node* x, int era, const NodeSet& ends);
  [[nodiscard]] int turn_of(const Node* node) const { return turns_.contains(node) ? turns_.at(node) : -1; }
  void keep_order_of_arrival(Node* x);

  Graph& graph_;
  const Exposure& exposure_;
  std::int64_t large_;
  bool at_any_size_;
  Saver saver_;
  std::map<const Node*, bool> has_rule_;
  std::map<const Node*, int> turns_;                                     // in eager
  std::map<std::pair<const Node*, const Node*>, int> turns_of_reading_;  // by a chain, and its input
  std::map<const Node*, int> waiting_;  // those that have a rule and no place yet, with the count of earlier barriers
};

}  // namespace epifuse::graph
