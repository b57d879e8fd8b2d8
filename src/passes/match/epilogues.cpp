#include "passes/match/epilogues.hpp"

#include "passes/passes.hpp"

namespace epifuse::graph {
namespace {

// One half of a tensor that is cut in two, and the nodes that cut it.
struct Half {
  Node* whole;
  std::int64_t dim;
  bool is_first;
  Nodes nodes;
};

bool is_half_of(const Value& size, const Value& whole, std::int64_t dim) {
  const Example* example = example_of(whole);
  return example != nullptr && is_double_of(example->size(dim), size.node() != nullptr ? size.node()->size : size);
}

std::optional<Half> match_part(Node* node, Node* parts, std::int64_t index) {
  const auto chunk = read(parts, "chunk"), call = chunk ? chunk : read(parts, "split");
  if (!call || (*call)["dim"].as<std::int64_t>() == nullptr || !node->example) return std::nullopt;
  const std::int64_t dim = (*call)["dim"].integer();
  const Value sizes = chunk ? node->example->size(dim) : (*call)["split_size_or_sections"];
  const List pair = sizes.as<List>() != nullptr ? sizes.list() : List{sizes, sizes};
  const bool is_in_two = pair.size() == 2 && (!chunk || (*call)["chunks"] == 2);
  if (!is_in_two || !is_half_of(pair[0], (*call)["input"], dim) || !is_half_of(pair[1], (*call)["input"], dim))
    return std::nullopt;
  return Half{(*call)["input"].node(), dim, index % 2 == 0, {parts, node}};
}

std::optional<Half> match_slice(Node* node, Node* whole, const List& index) {
  const Slice* cut = index.empty() ? nullptr : index.back().as<Slice>();
  if (cut == nullptr || !cut->bounds[2].is_none()) return std::nullopt;
  const List before(index.begin(), index.end() - 1);
  const bool is_last_axis = before == List{Ellipsis()};
  if (!is_last_axis && before != List(before.size(), Slice{List(3)})) return std::nullopt;
  const std::int64_t dim = is_last_axis ? -1 : std::ssize(before);
  const Value &start = cut->bounds[0], &stop = cut->bounds[1];
  if ((start.is_none() || start == 0) && is_half_of(stop, whole, dim)) return Half{whole, dim, true, {node}};
  if (stop.is_none() && is_half_of(start, whole, dim)) return Half{whole, dim, false, {node}};
  return std::nullopt;
}

std::optional<Half> match_half(const Value& value) {
  const auto item = read(value, "getitem");
  if (!item) return std::nullopt;
  Node* source = (*item)["input"].node();
  if (const auto* index = (*item)["other"].as<std::int64_t>()) return match_part(value.node(), source, *index);
  const List* index = (*item)["other"].as<List>();
  return index != nullptr ? match_slice(value.node(), source, *index) : std::nullopt;
}

// The nodes that work out the halves' size from the whole.
Nodes size_readers(const Node* whole, const Nodes& halves) {
  Nodes readers = those_of(whole->users, [](Node* user) { return is_named(user, {"size", "getattr"}); });
  for (std::size_t at = 0; at < readers.size(); ++at) {
    readers = readers + those_of(readers[at]->users, [&](Node* user) {
                return is_named(user, {"getitem", "floordiv"}) && !has(halves, user);
              });
  }
  return readers;
}

// The gate's half, with all the nodes of the split, if these are the halves of one tensor and only `users` read them.
std::optional<Half> match_packed(const Value& value, const Value& gate, const Nodes& users) {
  const auto other = match_half(value);
  auto half = match_half(gate);
  if (!half || !other || half->whole != other->whole || half->dim != other->dim || half->is_first == other->is_first)
    return std::nullopt;
  const Nodes nodes = other->nodes + half->nodes, readers = size_readers(half->whole, nodes);
  const auto are_read_outside = [](const Nodes& these, const Nodes& inside) {
    return std::ranges::any_of(these, [&](const Node* each) { return is_read_outside(each, inside); });
  };
  if (are_read_outside(nodes, nodes + users)) return std::nullopt;
  half->nodes = are_read_outside(readers, nodes + readers) ? nodes : nodes + readers;
  return half;
}

// One operand of a product, with its activation if nothing else needs that.
Activated side_of(const List& patterns, Node* product, const char* operand) {
  const Value value = (*product->given)[operand];
  const auto found = match_activation(patterns, value);
  return found && value.node()->users == Nodes{product} ? *found : Activated{"identity", true, value};
}

std::optional<FoundEpilogue> match_gate(const List& patterns, Node* node) {
  Nodes nodes{node};
  Value limit;
  if (const auto clamp = read(node, "clamp")) {
    limit = (*clamp)["max"];
    node = (*clamp)["input"].node();
    const double most = limit.number().value_or(0);
    if (node == nullptr || !(most > 0) || (*clamp)["min"] != -most || node->users.size() > 1) return std::nullopt;
    nodes.push_back(node);
  }
  const auto product = read(node, "mul");
  if (!product || !std::ranges::all_of(product->values, &Value::node) || match_activation(patterns, node))
    return std::nullopt;
  const Activated left = side_of(patterns, node, "input"), right = side_of(patterns, node, "other");
  const auto cheapness = [](const Activated& side) { return side.name == "identity" ? 2 : side.name == "softsign"; };
  const bool gate_is_left = cheapness(left) < cheapness(right);
  const Activated &value = gate_is_left ? right : left, &gate = gate_is_left ? left : right;
  nodes = nodes + value.nodes + gate.nodes;
  const bool is_exact = value.is_exact && gate.is_exact;
  const auto half = match_packed(value.input, gate.input, nodes);
  if (gate.name != "identity") {
    const Form form{gate.name, true, half ? half->is_first : gate_is_left, value.name, limit};
    if (!half) return FoundEpilogue{form, value.input.node(), gate.input.node(), -1, nodes, is_exact};
    return FoundEpilogue{form, half->whole, nullptr, half->dim, nodes + half->nodes, is_exact};
  }
  const auto both = half ? match_activation(patterns, half->whole) : std::nullopt;  // applied before the split
  if (!both) return std::nullopt;
  const Form form{both->name, true, false, both->name, limit};
  return FoundEpilogue{form, both->input.node(), nullptr, half->dim, nodes + half->nodes + both->nodes, both->is_exact};
}

}  // namespace

std::string Form::describe() const {
  if (!gated) return is_identity() ? "plain" : activation;
  return activation + " gate" + (value_activation == "identity" ? "" : " on " + value_activation);
}

std::optional<FoundEpilogue> match_epilogue(const List& patterns, Node* last) {
  if (const auto glu = read(last, "glu"); glu && (*glu)["dim"].as<std::int64_t>() != nullptr)
    return FoundEpilogue{{"sigmoid", true}, (*glu)["input"].node(), nullptr, (*glu)["dim"].integer(), {last}, false};
  if (auto gate = match_gate(patterns, last)) return gate;
  const auto found = match_activation(patterns, last);
  if (!found) return std::nullopt;
  return FoundEpilogue{{found->name}, found->input.node(), nullptr, -1, found->nodes, found->is_exact};
}

Value ends_in_epilogue(Graph& graph, const List& options) {
  return match_epilogue(options.at(0).list(), graph.nodes().back()->inputs.at(0)).has_value();
}

}  // namespace epifuse::graph
