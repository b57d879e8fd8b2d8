#include "passes/match/match.hpp"

namespace epifuse::graph {
namespace {

// Layers on one input, in order.
using Group = std::vector<Linear>;

MaybeReason why_apart(const Editor& editor, const Group& group, const Linear& linear) {
  for (const Node* parameter : {linear.weight, linear.bias}) {
    if (parameter != nullptr && !precedes(parameter, group[0].node))
      return Reason{"its weight or bias is made after the first linear on that input"};
  }
  const auto has_other_ends = [&](const Linear& each) {
    return each.node->needs_gradient && each.node->ends != linear.node->ends;
  };
  // Inductor's graph is one node of autograd.
  if (editor.backend != Backend::inductor && linear.node->needs_gradient && std::ranges::any_of(group, has_other_ends))
    return Reason{"a backward pass may come to one of them and not the other"};
  return barrier_between(editor.graph, group.back().node, linear.node);
}

void merge(Editor& editor, const Group& group) {
  Nodes nodes, weights, biases, results;
  Node* x = nullptr;
  for (const Linear& stale : group) {
    const Linear linear = match_linear(stale.node).value();  // an earlier merge may have replaced its operands
    x = linear.input;
    nodes.push_back(linear.node);
    weights.push_back(linear.weight);
    biases.push_back(linear.bias);
  }
  Node* merged = editor.graph.insert(nodes[0], "multi_linear", {x, weights, biases}, nodes);
  editor.note(merged, {"multi_linear", std::to_string(nodes.size()) + " layers"});
  for (Node* node : nodes) results.push_back(editor.graph.insert(nodes[0], "getitem", {merged, results.size()}, node));
  for (std::size_t at = 0; at < nodes.size(); ++at) editor.graph.replace(nodes[at], results[at]);
}

}  // namespace

std::optional<Linear> match_linear(Node* node) {
  const auto call = read(node, "linear");
  if (!call || !node->example || !is_float(node->dtype)) return std::nullopt;
  const Example *weight = example_of((*call)["weight"]), *bias = example_of((*call)["bias"]);
  if (weight == nullptr || weight->rank() != 2) return std::nullopt;
  if (!(*call)["bias"].is_none() && (bias == nullptr || bias->shape != List{weight->size(0)})) return std::nullopt;
  return Linear{node, (*call)["input"].node(), (*call)["weight"].node(), (*call)["bias"].node()};
}

bool would_save_too_much(Editor& editor, const Linear& linear, Node* last) {
  return linear.weight->needs_gradient && linear.input->dtype == linear.node->dtype &&
         !editor.endangered({linear.input}, {linear.node, last}).empty();
}

void merge_linears(Editor& editor) {
  std::vector<Group> groups;
  std::map<const Node*, std::size_t> latest;  // of the groups on each input
  for (Node* node : editor.graph.nodes()) {
    const auto linear = match_linear(node);
    if (!linear) continue;
    MaybeReason why_alone = node->users.empty() ? MaybeReason(Reason{"its result is unused"}) : std::nullopt;
    if (!why_alone && would_save_too_much(editor, *linear, node)) why_alone = kSavesACopy;
    if (const auto found = latest.find(linear->input); found != latest.end()) {
      const MaybeReason reason = why_alone ? why_alone : why_apart(editor, groups[found->second], *linear);
      if (!reason) {
        groups[found->second].push_back(*linear);
        continue;
      }
      editor.miss({"multi_linear"}, {node}, *reason);
    }
    if (why_alone) continue;
    latest[linear->input] = groups.size();
    groups.push_back({*linear});
  }
  for (const Group& group : groups) {
    if (group.size() > 1) merge(editor, group);
  }
}

}  // namespace epifuse::graph
