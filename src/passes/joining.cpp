// Joins chains and products that follow one another into spans, wherever one node can pass for eager's graph.
#include <utility>

#include "passes/chains.hpp"
#include "passes/cutting.hpp"
#include "passes/passes.hpp"

namespace epifuse::graph {
namespace {

constexpr std::int64_t kMostMasked = 1 << 23;  // elements. A mask that is drawn inside a span takes a pass over so many

// Nodes that follow one another. Every backward pass that comes to one of them comes to all.
struct Run {
  Nodes nodes;
  std::optional<NodeSet> ends;
  bool draws = false;

  [[nodiscard]] bool suits(const Node* node) const { return !node->needs_gradient || !ends || *ends == node->ends; }

  // The order in which gradients reach a tensor must stay, since that gives it its strides.
  [[nodiscard]] bool touches(const Node* node) const {
    const auto is_inside = [&](const Node* each) { return has(nodes, each); };
    return std::ranges::any_of(node->inputs, [&](const Node* input) {
      return is_inside(input) ||
             (node->needs_gradient && input->needs_gradient && std::ranges::any_of(input->users, is_inside));
    });
  }
};

class Joiner {
 public:
  Joiner(Graph& graph, const Exposure& exposure, Chainer& chainer)
      : graph_(graph), exposure_(exposure), chainer_(chainer) {}

  void chain_loose_nodes() {
    for (const Nodes& run : runs_of([&](Node* node) { return is_call(node) || is_loose(node); })) {
      if (!is_worth_it(run)) continue;
      std::vector<Nodes> chains(1);
      for (Node* node : run) {
        if (graph_.holds("splits", node) || is_loose(node)) {
          chains.back().push_back(node);
        } else {
          chains.emplace_back();
        }
      }
      for (const Nodes& nodes : chains) {
        if (!nodes.empty()) chainer_.chain(nodes);
      }
    }
  }

  void join() {
    for (const Nodes& run : runs_of([&](Node* node) { return is_call(node); })) {
      const Nodes outputs = outputs_of(run);
      if (is_worth_it(run) && !outputs.empty())
        put_call(graph_, graph_.make(graph_.after(run.back()), "span", {run, outputs}), outputs, run);
    }
  }

 private:
  // Whether a span can hold it as a call.
  bool is_call(Node* node) {
    if (node->name == "draw_mask_for_new") return node->elements() < kMostMasked;
    const Value saved = graph_.about(node, "saved_as_call");
    return !saved.is_none() && std::ranges::none_of(saved.nodes(), [&](const Node* each) {
      return exposure_.endangers(each, {node}, node);
    });
  }

  // Whether it was left out of any chain, and could be one. Autograd must know of views that others see.
  bool is_loose(Node* node) {
    const auto is_reached = [&](const Node* each) { return exposure_.reaches(each, node); };
    const bool is_seen = graph_.holds("is_view", node) &&
                         (node->example ? is_reached(node) : std::ranges::any_of(node->users, is_reached));
    return !is_item(graph_, node) && !is_seen && chainer_.has_rule(node);
  }

  // The order of draws must stay too.
  bool can_come_before(const Run& run, Node* node) {
    const bool is_fixed = node->name == "output" || node->is_barrier || node->shares_tensors;
    return !is_fixed && !(run.draws && graph_.holds("draws", node)) && !run.touches(node);
  }

  // It moves what lies in a run's way ahead of it, if it can.
  std::vector<Nodes> runs_of(const std::function<bool(Node*)>& is_member) {
    gather_items(graph_);
    note_ends(graph_);
    const auto takes_item = [&](Node* node) { return is_item(graph_, node); };
    std::vector<Nodes> runs;
    Run run;
    for (Node* node : those_of(graph_.nodes(), std::not_fn(takes_item))) {
      const Nodes with_items = Nodes{node} + in_order(those_of(node->users, takes_item));
      const bool joins = is_member(node),
                 is_slight = graph_.holds("is_view", node) || node->name == "draw_mask_for_new";
      if ((is_slight || !joins) && can_come_before(run, node)) {
        for (Node* each : run.nodes.empty() ? Nodes() : with_items) graph_.move(each, run.nodes[0]);
        continue;
      }
      if (!joins || !run.suits(node)) runs.push_back(std::exchange(run, {}).nodes);
      if (!joins || (is_slight && run.nodes.empty())) continue;
      run.nodes = run.nodes + with_items;
      if (node->needs_gradient) run.ends = node->ends;
      run.draws |= graph_.holds("draws", node);
    }
    return runs;
  }

  bool is_worth_it(const Nodes& run) {
    int cost = 0, calls = 0;  // to the host in PyTorch, counted in its simple operators
    for (Node* node : run) {
      if (is_item(graph_, node)) continue;
      calls += is_call(node) ? 1 : 0;
      const int of_call = is_named(node, {"linear", "addmm"}) ? 3
                          : is_named(node, {"scaled_dot_product_attention", "gather", "index_select", "getitem"})
                              ? 2
                              : kLeastLaunches;
      cost += is_call(node) ? of_call : 1;
    }
    return calls > 0 && cost > kLeastLaunches + 1 && std::ranges::any_of(run, &Node::needs_gradient);
  }

  Graph& graph_;
  const Exposure& exposure_;
  Chainer& chainer_;
};

}  // namespace

Value cut_for_training(Graph& graph, const List& options) {
  note_ends(graph);
  const Exposure exposure(graph);
  Chainer chainer(graph, exposure, options.at(0).integer(), options.at(1).is_true());
  chainer.run();
  Joiner joiner(graph, exposure, chainer);
  joiner.chain_loose_nodes();
  joiner.join();
  return {};
}

}  // namespace epifuse::graph
