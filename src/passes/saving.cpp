#include "passes/saving.hpp"

#include <array>

#include "passes/derive.hpp"

namespace epifuse::graph {
namespace {

using program::Op;

program::Node step_in(const Value& step) {
  program::Node made{step.at(0).text(), program::type_named(step.at(1).text())};
  for (const Value& input : step.at(2).list()) made.inputs.push_back(static_cast<int>(input.integer()));
  for (const Value& size : step.at(3).list()) made.sizes.push_back({size.at(0).integer(), size.at(1).is_true()});
  for (const Value& scalar : step.at(4).list()) made.scalars.push_back(scalar.number().value());
  return made;
}

bool needs_a_launch(Op op) {
  constexpr std::array kFree = {Op::input,  Op::constant,  Op::reshape, Op::permute, Op::slice,
                                Op::select, Op::unsqueeze, Op::expand,  Op::detach};
  return std::ranges::count(kFree, op) == 0;
}

}  // namespace

std::optional<Translation> Translation::of(Graph& graph, const Nodes& nodes) {
  const Value answer = graph.ask("translate", {Value(nodes)});
  if (answer.is_none()) return std::nullopt;
  Translation made;
  made.builder = answer.at(0);
  for (const Value& step : answer.at(1).list()) made.program_.add(step_in(step));
  for (const Value& named : answer.at(2).list())
    made.ids_[named.at(0).node()] = static_cast<int>(named.at(1).integer());
  made.inputs = answer.at(3).nodes();
  return made;
}

Nodes Translation::with_role(int role, const Nodes& outputs, const Nodes& kept) const {
  std::vector<int> roles(program_.nodes.size());
  for (const Node* node : those_of(inputs, &Node::needs_gradient)) roles[id_of(node)] |= program::kWanted;
  for (const Node* node : outputs) roles[id_of(node)] |= program::kSeeded;
  for (const Node* node : kept) roles[id_of(node)] |= program::kKept;
  derive(program_, roles);
  return those_of(inputs + kept, [&](const Node* node) { return (roles[id_of(node)] & role) != 0; });
}

bool can_be_copied(const Node* node) {
  return is_float(node->dtype) || node->dtype == "float64" || node->dtype == "bool" ||
         program::is_whole(program::type_named(node->dtype));
}

Nodes Saver::cheapest_reads(const Translation& chain, const Nodes& nodes, const Nodes& outputs,
                            const Node* before) const {
  // What could not be copied; the bytes held for it alone; those that are copied; and all that it reads.
  const auto cost_of = [&](const Nodes& kept) {
    std::array<std::int64_t, 4> cost{};
    for (const Node* node : chain.with_role(program::kRead, outputs, kept)) {
      const bool is_copied = exposure_.endangers(node, nodes, before);
      const std::int64_t bytes = node->example->bytes;
      cost[0] += is_copied && !can_be_copied(node) ? 1 : 0;
      cost[1] += is_copied || !saved_.contains(node->memory()) ? bytes : 0;
      cost[2] += is_copied ? bytes : 0;
      cost[3] += bytes;
    }
    return cost;
  };
  Nodes kept;
  auto least = cost_of(kept);
  // At a tie a result is best, since it is written anyway.
  for (Node* node : outputs + those_of(nodes, [&](const Node* each) { return !has(outputs, each); })) {
    if (graph_.holds("is_view", node) || !needs_a_launch(chain.step_of(node).op)) continue;
    if (const auto cost = cost_of(kept + Nodes{node}); cost < least) {
      least = cost;
      kept.push_back(node);
    }
  }
  return chain.with_role(program::kRead, outputs, kept);
}

}  // namespace epifuse::graph
