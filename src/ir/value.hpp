// An argument of a graph's node, or anything else that the passes and Python tell one another.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace epifuse::graph {

struct Node;
class Value;
using List = std::vector<Value>;
using Nodes = std::vector<Node*>;

struct Ellipsis {
  bool operator==(const Ellipsis&) const = default;
};

// An object that only Python can read, by its place in Python's table. Nodes have their places in that too.
struct Thing {
  std::int64_t place;
  bool operator==(const Thing&) const = default;
};

// A size that changes between calls. Equal expressions have the same number.
struct Symbol {
  std::int64_t number, number_of_double;
  bool operator==(const Symbol&) const = default;
};

struct Slice {
  List bounds;  // start, stop and step
  bool operator==(const Slice& other) const;
};

// NOLINTBEGIN(*-explicit-*)
class Value {
 public:
  Value() = default;  // None
  Value(bool flag) : held_(flag) {}
  Value(std::integral auto number) : held_(static_cast<std::int64_t>(number)) {}
  Value(double number) : held_(number) {}
  Value(const char* text) : held_(std::string(text)) {}
  Value(std::string text) : held_(std::move(text)) {}
  Value(Node* node) : held_(node == nullptr ? Held() : Held(node)) {}
  Value(List items) : held_(std::move(items)) {}
  Value(const Nodes& nodes) : held_(List(nodes.begin(), nodes.end())) {}
  Value(Ellipsis dots) : held_(dots) {}
  Value(Thing thing) : held_(thing) {}
  Value(Symbol symbol) : held_(symbol) {}
  Value(Slice slice) : held_(std::move(slice)) {}
  // NOLINTEND(*-explicit-*)

  // Null if it is of another type.
  template <class Type>
  [[nodiscard]] const Type* as() const {
    return std::get_if<Type>(&held_);
  }

  // These throw if it is of another type.
  [[nodiscard]] std::int64_t integer() const { return as<bool>() ? *as<bool>() : std::get<std::int64_t>(held_); }
  [[nodiscard]] const std::string& text() const { return std::get<std::string>(held_); }
  [[nodiscard]] const List& list() const { return std::get<List>(held_); }
  [[nodiscard]] const Value& at(std::size_t place) const { return list().at(place); }

  [[nodiscard]] bool is_none() const { return held_.index() == 0; }
  [[nodiscard]] bool is_true() const { return *this == true; }
  [[nodiscard]] Node* node() const { return as<Node*>() == nullptr ? nullptr : *as<Node*>(); }
  [[nodiscard]] std::optional<double> number() const;
  // Those in it at any depth, once each.
  [[nodiscard]] Nodes nodes() const;

  // As in Python, 1 equals 1.0. Sizes are equal only if they surely are.
  bool operator==(const Value& other) const;

 private:
  using Held = std::variant<std::monostate, bool, std::int64_t, double, std::string, Node*, List, Ellipsis, Thing,
                            Symbol, Slice>;
  Held held_;
};

bool is_double_of(const Value& size, const Value& half);

// JSON, with {"at": place} for a node or a thing.
std::string json_of(const Value& value);

// Reads what python/epifuse/_patterns/passes.py has written, and moves `words` past it.
Value read_value(const std::int64_t*& words, const std::function<Node*(std::int64_t)>& node_at);

}  // namespace epifuse::graph
