// Puts calls in place of what was matched, and keeps the record of what was done and what nearly was.
#pragma once

#include "passes/history.hpp"

namespace epifuse::graph {

// What gets the graph next. A compiler does better on some patterns, so those are left to it.
enum class Backend : std::uint8_t {
  none,
  inference,  // the generator, with no gradient
  training,   // the generator, which leaves gates to the prebuilt kernels for the sake of their backward
  inductor,
};

// For the report.
struct Rewrite {
  std::string kind, detail;
  bool is_exact = true;
};

// Why a rewrite was not made. In the text, {} stands for the culprit's name. With no text, it would round differently.
struct Reason {
  const char* text;
  Node* culprit = nullptr;
};

using MaybeReason = std::optional<Reason>;

struct Replacement {
  const char* function;
  List arguments;
  List saved;              // those that it keeps for backward. It gets a copy of any that eager would let be edited
  bool passes_on = false;  // so that it gives a pair: what the nodes gave, and its first argument
};

MaybeReason barrier_between(const Graph& graph, const Node* first, const Node* last);

class Editor {
 public:
  Editor(Graph& graph, bool is_exact, Backend backend) : graph(graph), is_exact(is_exact), backend(backend) {}

  // Why these cannot become one call where the last of them stands.
  [[nodiscard]] MaybeReason obstacle(const Nodes& nodes) const;
  // If it does not, that is a miss.
  bool allows(const Rewrite& rewrite, const Nodes& nodes);
  void miss(const Rewrite& rewrite, const Nodes& nodes, const Reason& reason);

  // Those of `saved` that a call in place of `nodes` must not keep for backward.
  Nodes endangered(const List& saved, const Nodes& nodes);

  Node* replace(Rewrite rewrite, const Nodes& nodes, Replacement replacement);
  // Also erases the sizes and constants that only it used.
  void erase(Node* node);

  void note(Node* call, Rewrite rewrite) { rewrites_.emplace_back(call, std::move(rewrite)); }
  [[nodiscard]] std::optional<Rewrite> rewrite_at(const Node* call) const;
  // Tells Python of the rewrites that still stand.
  void finish();

  Graph& graph;
  const bool is_exact;
  const Backend backend;

 private:
  std::vector<std::pair<Node*, Rewrite>> rewrites_;
  std::optional<Exposure> exposure_;
};

}  // namespace epifuse::graph
