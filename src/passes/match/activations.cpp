#include "passes/match/epilogues.hpp"

namespace epifuse::graph {
namespace {

struct Bound {
  Node* x = nullptr;
  Nodes nodes;
};

bool is_zero(const Value& value, const Bound& bound) {
  if (const auto like = read(value, "zeros_like")) {
    const Node* model = (*like)["input"].node();
    return model == bound.x || has(bound.nodes, model);
  }
  if (name_of(value) == "tensor") return value.node()->first() == 0;
  return is_named(value, {"zeros", "new_zeros"}) && !value.node()->args.empty() && value.node()->args.back() == List();
}

bool extend(const Value& pattern, const Value& value, Bound& bound) {
  if (pattern == Ellipsis()) {
    if (bound.x == nullptr) bound.x = value.node();
    return bound.x != nullptr && value == bound.x;
  }
  if (pattern.as<List>() == nullptr) return value == pattern;
  const std::string& name = pattern.at(0).text();
  if (name == "zeros_like") return is_zero(value, bound);
  auto call = read(value, name);
  const int orders = is_named(value, {"add", "mul", "logaddexp"}) ? 2 : 1;
  for (int order = 0; call && order < orders; ++order, std::ranges::reverse(call->values)) {
    Bound attempt = bound;
    add_once(attempt.nodes, value.node());
    // Last operand first, so that a zeros_like is checked against an input that is already bound.
    std::size_t left = call->values.size();
    while (left > 0 && extend(pattern.at(left), call->values[left - 1], attempt)) --left;
    if (left > 0) continue;
    bound = attempt;
    return true;
  }
  return false;
}

}  // namespace

std::optional<Activated> match_activation(const List& patterns, const Value& last) {
  for (const Value& pattern : patterns) {
    Bound bound;
    if (!extend(pattern.at(2), last, bound)) continue;
    Nodes zeros;
    for (const Node* part : bound.nodes) {
      zeros = zeros + those_of(part->inputs, [&](const Node* each) {
                return each->name == "zeros_like" && each != bound.x && each->users.size() == 1;
              });
    }
    return Activated{pattern.at(0).text(), pattern.at(1).is_true(), bound.x, bound.nodes + zeros};
  }
  return std::nullopt;
}

}  // namespace epifuse::graph
