#include <tuple>

#include "passes/passes.hpp"

namespace epifuse::graph {
namespace {

// The places of the operands that autocast casts, other than weights.
std::vector<std::size_t> cast_places(Node* node) {
  if (is_named(node, {"linear", "conv1d", "conv2d", "conv3d", "run_mlp", "multi_linear", "depthwise"})) return {0};
  if (node->name == "addmm") return {1};
  if (is_named(node, {"matmul", "bmm"})) return {0, 1};
  if (node->name == "scaled_dot_product_attention") return {0, 1, 2};
  return std::vector<std::size_t>(node->name == "run_mlp_between" ? 1 : 0, 2);
}

bool has_weights(Node* node) { return cast_places(node).size() == 1; }

bool turns_autocast_off(const Node* node) {
  return node->name == "enter_autocast" && node->args.size() > 2 && node->args[2] == false;
}

// A region that turns autocast off for mere arithmetic would split a chain. Its nodes remember it instead.
void dissolve_region(Graph& graph, Node* entry) {
  Nodes inside;
  Node* node = graph.after(entry);
  for (; !node->is_barrier && graph.holds("is_arithmetic", node); node = graph.after(node)) inside.push_back(node);
  if (entry->users != Nodes{node}) return;
  graph.ask("note_autocast_off", {entry->first(), inside});
  graph.erase(node);
  graph.erase(entry);
}

void cast_operands(Graph& graph) {
  std::map<std::pair<const Node*, std::string>, Node*> casts;
  for (Node* node : graph.nodes()) {
    if (node->is_barrier) casts.clear();
    for (const std::size_t place : cast_places(node)) {
      Node* x = place < node->args.size() ? node->args[place].node() : nullptr;
      if (example_of(x) == nullptr || x->dtype == node->dtype || x->dtype.find("float") == std::string::npos) continue;
      if (x->needs_gradient && x->example->is_leaf) continue;  // a weight, whose cast autocast keeps
      Node*& cast = casts[{x, node->dtype}];
      if (cast == nullptr) cast = graph.make(node, "cast", {x, node->dtype}).at(0);
      graph.set_argument(node, place, cast);
    }
  }
}

// Weights that are cast in one launch, where autocast would make one for each.
struct Batch {
  Node* start;
  std::string dtype;
  Nodes weights, readers;
};

// Each comes as early as it may.
std::vector<Batch> batches_in(const Graph& graph, std::int64_t most_held) {
  std::vector<Batch> batches;
  const Nodes nodes = graph.nodes();
  Node* start = *std::ranges::find_if(nodes, [](const Node* node) { return node->name != "placeholder"; });
  std::int64_t held = 0;
  for (Node* node : nodes) {
    if (node->is_barrier) std::tie(start, held) = std::pair(graph.after(node), 0);
    if (!has_weights(node) || !is_half(node->dtype)) continue;
    const Nodes weights = those_of(node->inputs, [](const Node* each) {
      return each->name == "placeholder" && each->example && each->dtype == "float32";
    });
    std::int64_t elements = 0;
    for (const Node* weight : weights) elements += weight->elements();
    if (held > 0 && held + elements > most_held) std::tie(start, held) = std::pair(node, 0);
    held += elements;
    if (weights.empty()) continue;
    auto batch = std::ranges::find_if(
        batches, [&](const Batch& each) { return each.start == start && each.dtype == node->dtype; });
    if (batch == batches.end()) batch = batches.insert(batch, {start, node->dtype});
    for (Node* weight : weights) add_once(batch->weights, weight);
    batch->readers.push_back(node);
  }
  return batches;
}

void cast_weights(Graph& graph, std::int64_t most_held) {
  for (const auto& [start, dtype, weights, readers] : batches_in(graph, most_held)) {
    const Nodes made = graph.make(start, "cast_weights", {weights, dtype});  // the call, and then each cast
    for (std::size_t at = 0; at < weights.size(); ++at) {
      Node* weight = weights[at];
      graph.redirect(those_of(readers, [&](const Node* each) { return has(each->inputs, weight); }), weight,
                     made.at(at + 1));
    }
  }
}

}  // namespace

Value remove_idle_casts(Graph& graph, const List& options) {
  const Nodes nodes = graph.nodes();
  const Nodes entries = those_of(nodes, [](const Node* node) { return node->name == "enter_autocast"; });
  if (!options.at(0).is_true() && std::ranges::all_of(entries, turns_autocast_off)) {
    for (Node* node : those_of(nodes, [](const Node* each) { return each->name == "exit_autocast"; }) + entries)
      graph.erase(node);
  }
  for (Node* node : graph.nodes()) {
    if (!is_named(node, {"to", "float", "half", "bfloat16", "type_as"}) || node->keywords.has("memory_format"))
      continue;
    Node* source = node->first().node();
    if (source != nullptr && node->memory() != 0 && node->memory() == source->memory() && node->dtype == source->dtype)
      graph.replace(node, source);
  }
  return {};
}

Value spell_out_casts(Graph& graph, const List& options) {
  for (Node* entry : those_of(graph.nodes(), turns_autocast_off)) dissolve_region(graph, entry);
  cast_operands(graph);
  if (!options.at(0).is_true()) cast_weights(graph, options.at(1).integer());
  return {};
}

}  // namespace epifuse::graph
