#include "passes/history.hpp"

#include <ranges>

namespace epifuse::graph {

void note_ends(Graph& graph) {
  const Nodes nodes = graph.nodes();
  for (Node* node : nodes | std::views::reverse) {
    node->ends.clear();
    if (!node->needs_gradient) continue;
    for (Node* user : node->users) {
      if (user->name == "output" || user->is_barrier || user->shares_tensors) node->ends.insert(node);
      if (user->first() == node || !graph.holds("takes_models", user))
        node->ends.insert(user->ends.begin(), user->ends.end());
    }
  }
}

Exposure::Exposure(Graph& graph) : graph_(&graph) {
  const Nodes nodes = graph.nodes();
  const auto expose = [&](const Nodes& values, const Node* until) {
    const Value memories = graph.ask("memories", {values.begin(), values.end()});
    for (const Value& memory : memories.list()) {
      const Node*& known = until_.try_emplace(memory.integer(), until).first->second;
      known = std::max(known, until, precedes);
    }
  };
  for (Node* node : nodes) {
    const Value edited = graph.about(node, "edited");  // None if it may do anything
    if (is_named(node, {"placeholder", "get_attr", "output"}) || edited.is_none() || node->shares_tensors)
      expose(node->inputs + Nodes{node}, nodes.back());
    if (!edited.nodes().empty()) expose(edited.nodes(), node);
  }
}

bool Exposure::reaches(const Node* value, const Node* after) const {
  const auto found = until_.find(value->memory());
  return found != until_.end() && !precedes(found->second, after);
}

bool Exposure::endangers(const Node* value, const Nodes& nodes, const Node* after) const {
  return reaches(value, after) && std::ranges::none_of(nodes, [&](Node* node) {
           return std::ranges::count(graph_->about(node, "saved_in_eager").list(), Value(value->memory())) > 0;
         });
}

}  // namespace epifuse::graph
