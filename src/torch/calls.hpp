// The calls that a program makes with no Python. python/epifuse/_program/calls.py lays their arguments out.
#pragma once

#include <algorithm>

#include "ir/program.hpp"
#include "torch/call.hpp"

namespace epifuse::binding {

using MaybeDouble = std::optional<double>;
using MaybeFloatType = std::optional<ScalarType>;  // as its place among these, or -1

inline constexpr std::array kFloatTypes{ScalarType::Float, ScalarType::Half, ScalarType::BFloat16};

// A call's inputs, sizes and scalars. Each kind is read in order.
class Arguments {
 public:
  Arguments(const program::Node& node, Tensors& inputs, const program::Sizes& sizes, std::int64_t route)
      : node_(node), inputs_(inputs), sizes_(sizes), route_(route) {}

  // A list of sizes starts with its length, and an optional double is there if any scalar is left.
  template <class Type>
  Type next();

  template <class Type>
  std::vector<Type> next_few(std::size_t count) {
    std::vector<Type> list;
    list.reserve(count);
    while (list.size() < count) list.push_back(next<Type>());
    return list;
  }

  [[nodiscard]] std::size_t inputs_left() const { return node_.inputs.size() - inputs_read_; }
  [[nodiscard]] const std::vector<double>& scalars() const { return node_.scalars; }
  // The first input itself, so that the call can free it.
  Tensor& take_first();
  // The next size, unless a route is forced.
  std::int64_t route();
  [[nodiscard]] std::int64_t forced_route() const { return route_; }
  // Of the sizes that came with this run. The last is 1.
  [[nodiscard]] std::int64_t from_end(std::size_t place) const { return sizes_.at(sizes_.size() - place); }

 private:
  const program::Node& node_;
  Tensors& inputs_;
  const program::Sizes& sizes_;
  std::int64_t route_;
  std::size_t inputs_read_ = 0, tensors_read_ = 0, sizes_read_ = 0, scalars_read_ = 0;
};

template <class Type>
Type Arguments::next() {
  if constexpr (std::is_same_v<Type, MaybeTensor>) {
    return node_.inputs.at(inputs_read_++) == program::kAbsent ? MaybeTensor() : inputs_.at(tensors_read_++);
  } else if constexpr (std::is_same_v<Type, Tensor>) {
    return next<MaybeTensor>().value();
  } else if constexpr (std::is_same_v<Type, program::Sizes>) {
    program::Sizes list(next<std::int64_t>());
    std::ranges::generate(list, [&] { return next<std::int64_t>(); });
    return list;
  } else if constexpr (std::is_same_v<Type, double>) {
    return node_.scalars.at(scalars_read_++);
  } else if constexpr (std::is_same_v<Type, MaybeDouble>) {
    return scalars_read_ < node_.scalars.size() ? MaybeDouble(next<double>()) : std::nullopt;
  } else if constexpr (std::is_same_v<Type, MaybeFloatType>) {
    const auto place = next<std::int64_t>();
    return place < 0 ? std::nullopt : MaybeFloatType(kFloatTypes.at(place));
  } else {
    return static_cast<Type>(node_.sizes.at(sizes_read_++).in(sizes_));
  }
}

inline constexpr std::string_view kCallPrefix = "call ";  // of a node's name

// Whether Python must first say, for each layout of a call's inputs, that it has eager's bits, and how it finds out.
enum class Approval : std::uint8_t { none, by_asking, by_trial };

struct CallRow {
  std::string_view name;
  Tensors (*run)(Arguments&);  // nothing, to leave these inputs to Python
  Approval approval = Approval::none;
};

// Null for a call that goes back to Python.
const CallRow* call_row(std::string_view node_name);

}  // namespace epifuse::binding
