// Chooses what a chain keeps for its backward.
#pragma once

#include "ir/program.hpp"
#include "passes/history.hpp"

namespace epifuse::graph {

// Nodes of the graph, written in a program's operators.
class Translation {
 public:
  // Nothing, unless each has a rule.
  static std::optional<Translation> of(Graph& graph, const Nodes& nodes);

  [[nodiscard]] int id_of(const Node* node) const { return ids_.at(node); }
  [[nodiscard]] const program::Node& step_of(const Node* node) const { return program_.nodes.at(id_of(node)); }
  // Those of the inputs and of `kept` that backward gives this role.
  [[nodiscard]] Nodes with_role(int role, const Nodes& outputs, const Nodes& kept) const;

  Nodes inputs;
  Value builder;  // Python's

 private:
  program::Program program_;
  std::map<const Node*, int> ids_;
};

bool can_be_copied(const Node* node);

class Saver {
 public:
  Saver(Graph& graph, const Exposure& exposure) : graph_(graph), exposure_(exposure) {}

  // What the backward of a chain that stands `before` that node is to read: inputs, and values that are kept where
  // that spares more.
  [[nodiscard]] Nodes cheapest_reads(const Translation& chain, const Nodes& nodes, const Nodes& outputs,
                                     const Node* before) const;
  // Later chains can then read it for nothing.
  void note_saved(const Node* value) { saved_.insert(value->memory()); }

 private:
  Graph& graph_;
  const Exposure& exposure_;
  std::set<Memory> saved_;
};

}  // namespace epifuse::graph
