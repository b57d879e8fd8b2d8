#include "torch/concatenation.hpp"

#include <utility>

namespace epifuse::binding {
namespace {

std::int64_t width_of(const Call& call, std::span<const Tensor> neighbours, View expected) {
  const int last = expected.rank - 1;
  std::int64_t width = 0;
  for (const Tensor& neighbour : neighbours) {
    const View view = call.view("a neighbour", neighbour);
    expected.shape[last] = view.shape[view.rank - 1];
    require_like({"a neighbour", view}, expected);
    width += expected.shape[last];
  }
  return width;
}

}  // namespace

Concatenation::Concatenation(const Call& call, const Neighbours& neighbours, const View& x, std::int64_t width)
    : call_(call),
      whole_(call.empty(x, width_of(call, neighbours.before, x) + width + width_of(call, neighbours.after, x))) {
  const View whole = call.view("out", whole_);
  const int last = whole.rank - 1;
  std::int64_t used = 0;
  const auto next = [&](std::int64_t columns) {
    return slice(whole, last, std::exchange(used, used + columns), columns);
  };
  const auto plan_copies = [&](std::span<const Tensor> tensors) {
    for (const Tensor& tensor : tensors) {
      copies_.push_back({.x = call.view("a neighbour", tensor), .out = next(tensor.size(last)), .axis = last});
    }
  };
  plan_copies(neighbours.before);
  place_ = next(width);
  plan_copies(neighbours.after);
}

Tensor Concatenation::finish() const {
  for (const Elementwise& copy : copies_) call_.run(copy);
  return whole_;
}

}  // namespace epifuse::binding
