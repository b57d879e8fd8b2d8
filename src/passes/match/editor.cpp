#include "passes/match/editor.hpp"

#include <ranges>

namespace epifuse::graph {

MaybeReason barrier_between(const Graph& graph, const Node* first, const Node* last) {
  for (Node* node = graph.after(first); precedes(node, last); node = graph.after(node)) {
    if (node->is_barrier) return Reason{"{} lies between its parts, and may edit a tensor or change a mode", node};
  }
  return std::nullopt;
}

MaybeReason Editor::obstacle(const Nodes& nodes) const {
  const auto [first, last] = std::ranges::minmax(nodes, precedes);
  for (Node* node : nodes) {
    if (node != last && is_read_outside(node, nodes)) return Reason{"{} is also used elsewhere", node};
  }
  return barrier_between(graph, first, last);
}

bool Editor::allows(const Rewrite& rewrite, const Nodes& nodes) {
  MaybeReason reason = obstacle(nodes);
  if (!reason && is_exact && !rewrite.is_exact) reason = {nullptr};
  if (reason) miss(rewrite, nodes, *reason);
  return !reason;
}

void Editor::miss(const Rewrite& rewrite, const Nodes& nodes, const Reason& reason) {
  const Value text = reason.text == nullptr ? Value() : reason.text;
  graph.ask("note_miss", {rewrite.kind, rewrite.detail, last_of(nodes), text, reason.culprit});
}

Nodes Editor::endangered(const List& saved, const Nodes& nodes) {
  const Node* last = last_of(nodes);
  if (!last->needs_gradient) return {};
  if (!exposure_) exposure_.emplace(graph);
  return those_of(Value(saved).nodes(), [&](const Node* each) { return exposure_->endangers(each, nodes, last); });
}

Node* Editor::replace(Rewrite rewrite, const Nodes& nodes, Replacement replacement) {
  Node* last = last_of(nodes);
  List& arguments = replacement.arguments;
  const Value like = replacement.passes_on ? Value(List{last, arguments[0]}) : last;
  for (Node* value : endangered(replacement.saved, nodes)) {
    Node* copy = graph.insert(last, "clone", {value});
    copy->ends = value->ends;
    std::ranges::replace(arguments, Value(value), Value(copy));
  }
  Node* call = graph.insert(last, replacement.function, arguments, like);
  Node* result = replacement.passes_on ? graph.insert(last, "getitem", {call, 0}, last) : call;
  for (Node* node : nodes)
    rewrite.is_exact &= rewrite_at(node).value_or(Rewrite()).is_exact && !graph.holds("is_inexact", node);
  note(call, std::move(rewrite));
  graph.redirect(last->users, last, result);
  const Nodes replaced = in_order(nodes);
  for (Node* node : replaced | std::views::reverse) erase(node);
  return call;
}

void Editor::erase(Node* node) {
  if (node->is_erased) return;
  const Nodes inputs = node->inputs;
  graph.erase(node);
  for (Node* input : inputs) {
    const bool is_leftover = is_named(input, {"getitem", "getattr", "size", "floordiv", "chunk", "split", "zeros_like",
                                              "tensor", "zeros", "new_zeros"});
    if (is_leftover && input->users.empty()) erase(input);
  }
}

std::optional<Rewrite> Editor::rewrite_at(const Node* call) const {
  const auto found = std::ranges::find(rewrites_, call, [](const auto& each) { return each.first; });
  return found == rewrites_.end() ? std::nullopt : std::optional(found->second);
}

void Editor::finish() {
  for (const auto& [call, rewrite] : rewrites_) {
    if (!call->is_erased) graph.ask("note_rewrite", {rewrite.kind, rewrite.detail, call, rewrite.is_exact});
  }
}

}  // namespace epifuse::graph
