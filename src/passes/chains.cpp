#include "passes/chains.hpp"

#include "passes/cutting.hpp"
#include "passes/derive.hpp"

namespace epifuse::graph {
namespace {

// Whether someone may ask for its whole gradient, which then cannot be left inside a kernel.
bool is_watched(Graph& graph, Node* node) {
  return std::ranges::any_of(node->users, [&](Node* user) {
    return is_named(user, {"output", "register_hook", "retain_grad"}) ||
           (user->first() == node && graph.holds("is_view", user) && is_watched(graph, user));
  });
}

// Whether it leads, at its full size, to a part of a concatenation. Keeping it would take a kernel of its own.
bool feeds_concatenation(const Node* node, std::int64_t elements, const Nodes& among) {
  return std::ranges::any_of(node->users, [&](const Node* user) {
    return has(among, user) &&
           (user->elements() > elements ? user->name == "cat" : feeds_concatenation(user, elements, among));
  });
}

// Those that may share a node with the first that has a history, or none if all may.
Nodes first_with_the_same_ends(const Nodes& body) {
  const Nodes trained = those_of(body, &Node::needs_gradient);
  Nodes apart;
  for (Node* node : body) {
    const bool follows = std::ranges::any_of(node->inputs, [&](const Node* each) { return has(apart, each); });
    if (follows || (node->needs_gradient && node->ends != trained[0]->ends)) apart.push_back(node);
  }
  return apart.empty() ? Nodes() : those_of(trained, [&](const Node* node) { return !has(apart, node); });
}

std::int64_t most_elements(const Nodes& nodes) {
  std::int64_t most = 0;
  for (const Node* node : nodes) most = std::max(most, node->elements());
  return most;
}

Nodes without(const Nodes& nodes, const Nodes& others) {
  return those_of(nodes, [&](const Node* node) { return !has(others, node); });
}

}  // namespace

Chainer::Chainer(Graph& graph, const Exposure& exposure, std::int64_t large, bool at_any_size)
    : graph_(graph), exposure_(exposure), large_(large), at_any_size_(at_any_size), saver_(graph, exposure) {
  int barriers = 0;
  for (Node* node : graph.nodes()) {
    turns_[node] = static_cast<int>(node->place);
    barriers += node->is_barrier ? 1 : 0;
    if (has_rule(node)) waiting_[node] = barriers;
  }
}

bool Chainer::has_rule(Node* node) {
  if (!has_rule_.contains(node)) {
    const bool is_split = graph_.holds("fits", node) && !node->example && graph_.holds("splits", node);
    has_rule_[node] = graph_.holds("fits", node) && Translation::of(graph_, is_split ? node->users : Nodes{node});
  }
  return has_rule_[node];
}

void Chainer::run() {
  Nodes earlier;
  for (Node* node : graph_.nodes()) {
    if (!waiting_.contains(node)) {
      provide(node->name == "output" || node->is_barrier ? earlier : Nodes(node->inputs), node);
      continue;
    }
    earlier.push_back(node);
    if (!graph_.holds("is_view", node) && is_watched(graph_, node)) provide({node}, graph_.after(node));
  }
  for (Node* x : those_of(graph_.nodes(), &Node::needs_gradient)) keep_order_of_arrival(x);
}

// The first gradient to reach x gives the sum its strides. In eager that is the last reader's, and so it stays: a
// reader that has moved past that one reads an alias, made before it.
void Chainer::keep_order_of_arrival(Node* x) {
  const Nodes readers = those_of(x->users, &Node::needs_gradient);
  if (readers.empty() || !x->example) return;
  Node* last = std::ranges::max(readers, {}, [&](const Node* user) {
    const auto found = turns_of_reading_.find({user, x});
    return found != turns_of_reading_.end() ? found->second : turn_of(user);
  });
  for (Node* user : readers) {
    if (precedes(last, user)) graph_.redirect({user}, x, graph_.make(last, "alias", {x}).at(0));
  }
}

Nodes Chainer::waiting_for(Nodes wanted) const {
  Nodes found;
  while (!wanted.empty()) {
    Node* node = wanted.back();
    wanted.pop_back();
    if (!waiting_.contains(node) || has(found, node)) continue;
    found.push_back(node);
    wanted.insert(wanted.end(), node->inputs.begin(), node->inputs.end());
  }
  return in_order(found);
}

void Chainer::provide(const Nodes& wanted, Node* before) {
  const Nodes nodes = waiting_for(wanted);
  if (nodes.empty()) return;
  const Nodes seen = views_seen_outside(graph_, nodes, [](Node*) { return true; });
  Nodes body;
  for (Node* node : nodes) {  // autograd joins the gradients of an input's parts, where we would pad each with zeros
    if (!(has(seen, node) || graph_.holds("splits", node)) || has(body, node->first().node())) body.push_back(node);
  }
  // Sums come first, which frees their terms before there is more to hold.
  Nodes first = those_of(nodes, [&](const Node* node) {
    return node->name == "add" && node->elements() >= large_ && feeds_concatenation(node, node->elements(), nodes);
  });
  if (first.empty()) first = first_with_the_same_ends(body);
  if (!first.empty()) {
    provide(first, before);
    return provide(nodes, before);
  }
  const Nodes views = those_of(body, [&](const Node* node) { return has(seen, node); });  // which PyTorch makes too
  const int era = waiting_[nodes[0]];
  for (Node* node : without(nodes, body) + without(body, views)) graph_.move(node, before);
  for (const Node* node : nodes) waiting_.erase(node);
  const bool is_chained = is_worth_it(body) && replace(body, views, before, era);
  for (Node* node : is_chained ? views : body) graph_.move(node, before);
}

bool Chainer::is_worth_it(const Nodes& nodes) {
  int launches = 0;
  for (Node* node : nodes) {
    // These two stand for edits in place, and in PyTorch would be copies more.
    if (is_named(node, {"assigned", "restrided"})) return true;
    launches += graph_.holds("sums", node) ? 2 : graph_.holds("is_view", node) ? 0 : 1;
  }
  return launches >= (at_any_size_ || most_elements(nodes) >= large_ ? 2 : kLeastLaunches);
}

bool Chainer::replace(const Nodes& nodes, const Nodes& views, Node* before, int era) {
  const Nodes inside = without(nodes, views), outputs = outputs_of(inside);
  Translation chain = Translation::of(graph_, nodes).value();
  std::set<int> distinct;
  for (const Node* node : outputs) distinct.insert(chain.id_of(node));
  if (outputs.empty() || chain.inputs.empty() || distinct.size() < outputs.size()) return false;

  const Nodes read = saver_.cheapest_reads(chain, nodes, outputs, before), kept = without(read, chain.inputs);
  const Nodes endangered = those_of(read, [&](const Node* node) { return exposure_.endangers(node, nodes, before); });
  if (!std::ranges::all_of(endangered, can_be_copied)) return false;
  Nodes snapshots;
  for (Node* node : endangered) snapshots.push_back(graph_.insert(before, "snapshot", {node}));
  if (!snapshots.empty()) chain = Translation::of(graph_, nodes + snapshots).value();
  for (const Node* node : without(read, endangered) + snapshots) saver_.note_saved(node);

  NodeSet ends;
  for (const Node* node : outputs) ends.insert(node->ends.begin(), node->ends.end());
  std::map<const Node*, Nodes> readers;  // of the inputs that it passes on
  const Nodes passed = those_of(chain.with_role(program::kAnswered, outputs, {}), [&](const Node* x) {
    return x->elements() >= most_elements(outputs + kept) && !(readers[x] = later_readers(x, era, ends)).empty();
  });
  Nodes results = in_order(outputs + kept + snapshots);
  std::ranges::sort(results, {}, [&](const Node* node) { return std::pair(chain.id_of(node), node->place); });
  const Nodes made = graph_.make(before, "chain", {chain.builder, results, kept, passed, endangered, snapshots});
  for (const Node* x : chain.inputs) {
    int& turn = turns_of_reading_[{made[0], x}] = -1;
    for (const Node* user : those_of(x->users, [&](const Node* each) { return has(nodes, each); }) + readers[x])
      turn = std::max(turn, turn_of(user));
  }
  const Nodes items = put_call(graph_, made, results + passed, inside + snapshots);
  for (std::size_t at = 0; at < passed.size(); ++at)
    graph_.redirect(readers[passed[at]], passed[at], items[results.size() + at]);
  return true;
}

// Such as a residual's sum. They must only read x, since what a Function passes on may not be edited.
Nodes Chainer::later_readers(const Node* x, int era, const NodeSet& ends) {
  return those_of(x->users, [&](Node* user) {
    return waiting_.contains(user) && waiting_[user] == era && !graph_.holds("is_view", user) && user->ends == ends;
  });
}

}  // namespace epifuse::graph
