#include "passes/cutting.hpp"

#include <ranges>

#include "passes/passes.hpp"

namespace epifuse::graph {
namespace {

// The runs of nodes between those that edit a tensor, change a mode or give something else than tensors.
std::vector<Nodes> segments_of(Graph& graph) {
  std::vector<Nodes> segments(1);
  for (Node* node : graph.nodes()) {
    if (graph.holds("fits", node)) {
      segments.back().push_back(node);
    } else if (!is_named(node, {"placeholder", "get_attr"}) && !segments.back().empty()) {
      segments.emplace_back();
    }
  }
  segments.pop_back();  // the output has ended the last
  return segments;
}

}  // namespace

Nodes views_seen_outside(Graph& graph, const Nodes& nodes, const std::function<bool(Node*)>& matters) {
  Nodes seen;
  for (Node* node : nodes | std::views::reverse) {
    const auto is_seen = [&](const Node* user) { return has(seen, user); };
    const bool is_wanted = std::ranges::any_of(node->users, is_seen) || (is_read_outside(node, nodes) && matters(node));
    if (is_wanted && graph.holds("is_view", node)) seen.push_back(node);
  }
  const auto is_part_of_seen = [&](Node* node) { return is_item(graph, node) && has(seen, node->first().node()); };
  return in_order(seen + those_of(nodes, is_part_of_seen));
}

void gather_items(Graph& graph) {
  const Nodes items = those_of(graph.nodes(), [&](Node* node) { return is_item(graph, node); });
  for (Node* item : items | std::views::reverse) graph.move(item, graph.after(item->first().node()));
}

Nodes put_call(Graph& graph, const Nodes& made, const Nodes& results, const Nodes& inside) {
  Nodes items(made.begin() + 1, made.end());
  for (std::size_t at = 0; at < results.size(); ++at) {
    Node* result = results[at];
    items.at(at)->ends = result->ends;
    if (!has(inside, result)) continue;
    graph.redirect(those_of(result->users, [&](const Node* user) { return !has(inside, user); }), result, items[at]);
  }
  const Nodes replaced = in_order(inside);
  for (Node* node : replaced | std::views::reverse) graph.erase(node);
  return items;
}

Value cut_for_inference(Graph& graph, const List& /*options*/) {
  const Exposure exposure(graph);
  gather_items(graph);
  for (const Nodes& segment : segments_of(graph)) {
    Node* before = graph.after(segment.back());
    // Whether someone could tell a view from another tensor on the same memory, as a linked block's guards can. Eager
    // has none of those that we added.
    const Nodes views = views_seen_outside(graph, segment, [&](Node* view) {
      const bool is_guarded = std::ranges::any_of(view->users, [](Node* user) { return user->name == "run_block"; });
      return (is_guarded || exposure.reaches(view, before)) && !graph.holds("is_ours", view);
    });
    const Nodes inside = those_of(segment, [&](const Node* node) { return !has(views, node); });
    const Nodes outputs = outputs_of(inside);
    if (outputs.empty()) continue;
    const Value translation = graph.ask("translate", {Value(segment)});
    const std::int64_t computed = translation.at(1).integer(), left_to_python = translation.at(2).integer();
    // A call that goes back to Python costs the host about what two nodes save it.
    if (computed < 2 && std::ssize(inside) < 4 + 3 * left_to_python) continue;
    const Nodes made = graph.make(before, "program", {translation.at(0), outputs});
    put_call(graph, made, outputs, inside);
    for (Node* view : views) graph.move(view, before);
  }
  return {};
}

}  // namespace epifuse::graph
