// Dynamo's graph, as the passes read and edit it. Python describes each node, and makes each edit in its own graph too.
#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "ir/value.hpp"

namespace epifuse::graph {

using Memory = std::int64_t;  // equal for a tensor and its views. 0 for none
using NodeSet = std::set<const Node*>;

// A tensor in the call that was captured.
struct Example {
  std::string dtype, device;
  List shape;
  std::int64_t elements, bytes;
  Memory memory;
  bool is_leaf;

  [[nodiscard]] std::int64_t rank() const { return std::ssize(shape); }
  [[nodiscard]] const Value& size(std::int64_t axis) const { return shape.at(axis < 0 ? axis + rank() : axis); }
  [[nodiscard]] bool is_cuda() const { return device.starts_with("cuda"); }
};

bool is_half(std::string_view dtype);
bool is_float(std::string_view dtype);  // that the prebuilt kernels take

// A call's arguments by name, in the order of its parameters.
struct Arguments {
  List names, values;

  [[nodiscard]] bool has(const char* name) const { return std::ranges::count(names, Value(name)) > 0; }
  const Value& operator[](const char* name) const {
    return values.at(std::ranges::find(names, Value(name)) - names.begin());
  }
};

struct Node {
  std::int64_t id = 0;
  std::size_t place = 0;  // in the graph's order
  bool is_erased = false;

  // The operator's, whichever way it was spelt, or that of one of our functions. Else "" for a call, "placeholder",
  // "get_attr" or "output".
  std::string name;
  List args;
  Arguments keywords;
  std::optional<Arguments> given;  // with their defaults, if the operator has no others
  Nodes inputs, users;

  std::optional<Example> example;  // if it is one tensor
  std::string dtype;               // of its first result
  Value size;                      // if it is one
  bool needs_gradient = false;
  bool is_barrier = false;      // it may edit a tensor, or change the grad mode, autocast or stream
  bool shares_tensors = false;  // with other people's code
  NodeSet ends;                 // see passes/history.hpp
  std::map<std::string, Value, std::less<>> answers;

  [[nodiscard]] Memory memory() const { return example ? example->memory : 0; }
  [[nodiscard]] std::int64_t elements() const { return example ? example->elements : 0; }
  [[nodiscard]] Value first() const { return args.empty() ? Value() : args[0]; }
};

// Each takes any argument, and gives nothing for one that is not such a node.
std::string_view name_of(const Value& value);
const Example* example_of(const Value& value);
std::optional<Arguments> read(const Value& value, std::string_view name);

inline bool is_named(const Value& value, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name_of(value)) > 0;
}

inline bool needs_gradient(const Value& value) { return value.node() != nullptr && value.node()->needs_gradient; }

inline bool precedes(const Node* a, const Node* b) { return a->place < b->place; }
inline Node* last_of(const Nodes& nodes) { return std::ranges::max(nodes, precedes); }
inline bool has(const Nodes& nodes, const Node* node) { return std::ranges::find(nodes, node) != nodes.end(); }

inline void add_once(Nodes& nodes, Node* node) {
  if (!has(nodes, node)) nodes.push_back(node);
}

template <class Item>
std::vector<Item> operator+(std::vector<Item> first, const std::vector<Item>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

template <class Test>
Nodes those_of(Nodes nodes, Test test) {
  std::erase_if(nodes, [&](Node* node) { return !std::invoke(test, node); });
  return nodes;
}

// In the graph's order, once each.
Nodes in_order(Nodes nodes);

inline bool is_read_outside(const Node* node, const Nodes& nodes) {
  return !std::ranges::all_of(node->users, [&](const Node* user) { return has(nodes, user); });
}

// Takes a list in JSON: a question's name, and its arguments. Gives the words of the answer, or null if Python raised.
using Python = const std::int64_t* (*)(const char* question);

class Graph {
 public:
  explicit Graph(Python python);

  // A copy, so that they can be edited meanwhile.
  [[nodiscard]] Nodes nodes() const;
  [[nodiscard]] Node* after(const Node* node) const;

  Value ask(const char* question, const List& arguments = {});
  // For a question about one node. The answer is kept until its arguments change.
  const Value& about(Node* node, const char* question);
  bool holds(const char* question, Node* node) { return about(node, question).is_true(); }

  // For a question whose answer is the nodes that Python has put before this one.
  Nodes make(Node* before, const char* question, const List& arguments);
  // A call of the function that Python knows by this name. It has the example of `like`, or of each of those as a
  // tuple. With none, Python works the example out.
  Node* insert(Node* before, const char* function, const List& arguments, const Value& like = {});

  void move(Node* node, Node* before);
  void set_argument(Node* node, std::size_t place, Node* value);
  void redirect(const Nodes& users, Node* from, Node* to);
  // It must have no users.
  void erase(Node* node);
  void replace(Node* node, Node* with);

 private:
  void describe(const Nodes& nodes);
  void put(Node* node, const Node* before);

  Python python_;
  std::map<std::int64_t, Node> by_id_;
  Nodes order_;  // with those that were erased, so that they can still be compared
};

}  // namespace epifuse::graph
