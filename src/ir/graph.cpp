#include "ir/graph.hpp"

#include "core/errors.hpp"

namespace epifuse::graph {
namespace {

std::optional<Arguments> arguments_in(const Value& pair) {
  return pair.is_none() ? std::nullopt : std::optional(Arguments{pair.at(0).list(), pair.at(1).list()});
}

std::optional<Example> example_in(const Value& facts) {
  if (facts.is_none()) return std::nullopt;
  return Example{facts.at(0).text(),    facts.at(1).text(),    facts.at(2).list(),   facts.at(3).integer(),
                 facts.at(4).integer(), facts.at(5).integer(), facts.at(6).is_true()};
}

void set_inputs(Node* node, const Nodes& inputs) {
  for (Node* input : node->inputs) {
    if (!has(inputs, input)) std::erase(input->users, node);
  }
  for (Node* input : inputs) add_once(input->users, node);
  node->inputs = inputs;
}

}  // namespace

bool is_half(std::string_view dtype) { return dtype == "float16" || dtype == "bfloat16"; }

bool is_float(std::string_view dtype) { return dtype == "float32" || is_half(dtype); }

std::string_view name_of(const Value& value) {
  return value.node() == nullptr ? std::string_view() : value.node()->name;
}

const Example* example_of(const Value& value) {
  return value.node() != nullptr && value.node()->example ? &*value.node()->example : nullptr;
}

std::optional<Arguments> read(const Value& value, std::string_view name) {
  return value.node() != nullptr && value.node()->name == name ? value.node()->given : std::nullopt;
}

Nodes in_order(Nodes nodes) {
  std::ranges::sort(nodes, precedes);
  nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
  return nodes;
}

Graph::Graph(Python python) : python_(python) {
  const Value all = ask("nodes");
  for (const Value& each : all.list()) {
    each.node()->place = order_.size();
    order_.push_back(each.node());
  }
  describe(order_);
}

Nodes Graph::nodes() const {
  return those_of(order_, [](const Node* node) { return !node->is_erased; });
}

Node* Graph::after(const Node* node) const {
  std::size_t place = node->place + 1;
  while (order_.at(place)->is_erased) ++place;
  return order_[place];
}

Value Graph::ask(const char* question, const List& arguments) {
  const std::int64_t* words = python_(json_of(List{question} + arguments).c_str());
  require(words != nullptr, "Python had no answer to \"%s\"", question);
  return read_value(words, [&](std::int64_t id) { return &by_id_.try_emplace(id, Node{.id = id}).first->second; });
}

const Value& Graph::about(Node* node, const char* question) {
  const auto known = node->answers.find(question);
  return known != node->answers.end() ? known->second : node->answers[question] = ask(question, {node});
}

void Graph::describe(const Nodes& nodes) {
  const Value descriptions = ask("describe", {nodes.begin(), nodes.end()});
  for (std::size_t at = 0; at < nodes.size(); ++at) {
    Node& node = *nodes[at];
    const Value& facts = descriptions.at(at);
    node.name = facts.at(0).text();
    node.args = facts.at(1).list();
    node.keywords = arguments_in(facts.at(2)).value();
    node.given = arguments_in(facts.at(3));
    set_inputs(&node, facts.at(4).nodes());
    node.example = example_in(facts.at(5));
    node.dtype = facts.at(6).text();
    node.size = facts.at(7);
    node.needs_gradient = facts.at(8).is_true();
    node.is_barrier = facts.at(9).is_true();
    node.shares_tensors = facts.at(10).is_true();
    node.answers.clear();
  }
}

void Graph::put(Node* node, const Node* before) {
  std::erase(order_, node);
  order_.insert(std::ranges::find(order_, before), node);
  for (std::size_t place = 0; place < order_.size(); ++place) order_[place]->place = place;
}

Nodes Graph::make(Node* before, const char* question, const List& arguments) {
  Nodes made = ask(question, List{before} + arguments).nodes();
  for (Node* node : made) put(node, before);
  describe(made);
  return made;
}

Node* Graph::insert(Node* before, const char* function, const List& arguments, const Value& like) {
  Node* node = make(before, "insert", {function, arguments, like}).at(0);
  if (const Nodes models = like.nodes(); !models.empty()) node->ends = models[0]->ends;
  return node;
}

void Graph::move(Node* node, Node* before) {
  if (node == before || after(node) == before) return;
  ask("move", {node, before});
  put(node, before);
}

void Graph::set_argument(Node* node, std::size_t place, Node* value) {
  ask("set_argument", {node, place, value});
  describe({node});
}

void Graph::redirect(const Nodes& users, Node* from, Node* to) {
  ask("redirect", {users, from, to});
  describe(Nodes(users));  // they may be the very list that this changes
}

void Graph::erase(Node* node) {
  ask("erase", {node});
  set_inputs(node, {});
  node->is_erased = true;
}

void Graph::replace(Node* node, Node* with) {
  redirect(node->users, node, with);
  erase(node);
}

}  // namespace epifuse::graph
