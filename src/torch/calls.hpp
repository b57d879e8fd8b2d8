// The calls that a program makes with no Python. python/epifuse/_program/calls.py lays their arguments out.
#pragma once

#include "ir/program.hpp"
#include "torch/call.hpp"

namespace epifuse::binding {

// A call's inputs, sizes and scalars. Each kind is read in order.
class Arguments {
 public:
  Arguments(const program::Node& node, Tensors& inputs, const program::Sizes& sizes, std::int64_t route)
      : node_(node), inputs_(inputs), sizes_(sizes), route_(route) {}

  // A list of sizes starts with its length, and an optional double is there if any scalar is left.
  template <class Type>
  Type next();

  [[nodiscard]] std::size_t inputs_left() const { return node_.inputs.size() - inputs_read_; }
  [[nodiscard]] const std::vector<double>& scalars() const { return node_.scalars; }
  // The first input itself, so that the call can free it.
  Tensor& take_first();
  // The next size, unless a route is forced.
  std::int64_t route();

 private:
  const program::Node& node_;
  Tensors& inputs_;
  const program::Sizes& sizes_;
  std::int64_t route_;
  std::size_t inputs_read_ = 0, tensors_read_ = 0, sizes_read_ = 0, scalars_read_ = 0;
};

struct CallRow {
  std::string_view name;
  Tensors (*run)(Arguments&);   // nothing, to leave these inputs to Python
  bool needs_approval = false;  // Python must first say, for each layout of its inputs, that it has eager's bits
};

// Null for a call that goes back to Python.
const CallRow* call_row(std::string_view node_name);

}  // namespace epifuse::binding
