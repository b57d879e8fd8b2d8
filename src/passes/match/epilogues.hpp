// Finds an epilogue: an activation, or a gate with its split and clamp.
#pragma once

#include "ir/graph.hpp"

namespace epifuse::graph {

struct Activated {
  std::string name;
  bool is_exact;
  Value input;
  Nodes nodes;
};

// The activation whose last operator is this. Each pattern is a name, whether the spelling has that activation's bits,
// and a tree: a list of an operator's name and its operands, with an ellipsis for x.
std::optional<Activated> match_activation(const List& patterns, const Value& last);

// As in python/epifuse/_ops/form.py. For a pair, `gate_first` says which is left of the product.
struct Form {
  std::string activation = "identity";
  bool gated = false, gate_first = false;
  std::string value_activation = "identity";
  Value clamp;

  [[nodiscard]] bool is_identity() const { return activation == "identity" && !gated; }
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] Value in_python(Graph& graph) const {
    return graph.ask("form", {activation, gated, gate_first, value_activation, clamp});
  }
};

// Without a gate there is only `first`. With one, `first` is packed, or the two are the value and the gate.
struct FoundEpilogue {
  Form form;
  Node *first, *second;
  std::int64_t dim;
  Nodes nodes;
  bool is_exact;
};

std::optional<FoundEpilogue> match_epilogue(const List& patterns, Node* last);

}  // namespace epifuse::graph
