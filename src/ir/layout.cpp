#include "ir/layout.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/errors.hpp"

namespace epifuse::program {
namespace {

// PyTorch sorts by insertion, and the first operand whose strides tell two axes apart decides between them.
Order order_of(std::span<const Layout> operands) {
  const Ints& shape = operands.front().shape;
  const auto is_outer = [&](int axis, int other) -> std::optional<bool> {
    for (const Layout& operand : operands) {
      const Int stride = operand.strides[axis], other_stride = operand.strides[other];
      if (stride == 0 || other_stride == 0) continue;
      if (stride != other_stride) return stride > other_stride;
      if (shape[axis] > shape[other]) return true;
    }
    return {};
  };
  Order order = row_major(operands.front().rank());
  for (int next = 1; next < std::ssize(order); ++next) {
    for (int moving = next, place = next - 1; place >= 0; --place) {
      const std::optional<bool> swaps = is_outer(order[place], order[moving]);
      if (swaps == false) break;
      if (swaps) std::swap(order[place], order[std::exchange(moving, place)]);
    }
  }
  return order;
}

}  // namespace

Int Layout::count() const { return std::reduce(shape.begin(), shape.end(), Int{1}, std::multiplies()); }

Int Layout::span() const {
  Int last = offset;
  for (int axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return last + 1;
}

Order row_major(int rank) {
  Order order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

Order channels_last(int rank) {
  Order order = row_major(rank);
  std::rotate(order.begin(), order.end() - 2, order.end() - 1);
  return order;
}

Order memory_order(const Layout& layout) {
  Order order = row_major(layout.rank());
  std::ranges::sort(order, {},
                    [&](int axis) { return std::tuple(layout.shape[axis] == 1, layout.strides[axis], -axis); });
  return order;
}

Layout dense_layout(Type type, const Ints& shape, const Order& order) {
  Layout layout{type, shape, Ints(shape.size())};
  Int step = 1;
  for (const int axis : order) layout.strides[axis] = std::exchange(step, step * shape[axis]);
  return layout;
}

bool is_dense(const Layout& layout, const Order& order) {
  Int step = 1;
  return std::ranges::all_of(order, [&](int axis) {
    return layout.shape[axis] == 1 || layout.strides[axis] == std::exchange(step, step * layout.shape[axis]);
  });
}

bool looks_channels_last(const Layout& layout) {
  if ((layout.rank() != 4 && layout.rank() != 5) || layout.strides[1] == 0) return false;
  Int least = layout.strides[1];
  for (const int axis : channels_last(layout.rank())) {
    if (layout.strides[axis] < least || (axis == 0 && least == layout.strides[1])) return false;
    least = layout.strides[axis] * layout.shape[axis];
  }
  return true;
}

Layout layout_like(Type type, const Layout& model) {
  if (is_dense(model, memory_order(model))) return {type, model.shape, model.strides};
  return dense_layout(type, model.shape, order_of({&model, 1}));
}

Layout pointwise_layout(Type type, std::span<const Layout> operands) {
  const Layout& first = operands.front();
  const auto all = [&](auto holds) { return std::ranges::all_of(operands, holds); };
  if (all([&](const Layout& each) { return each.shape == first.shape; })) {
    std::vector<Order> usual{row_major(first.rank())};
    if (first.rank() == 4) usual.push_back(channels_last(4));
    for (const Order& order : usual) {
      if (all([&](const Layout& each) { return is_dense(each, order); })) return dense_layout(type, first.shape, order);
    }
    if (all([&](const Layout& each) { return each.strides == first.strides; })) return layout_like(type, first);
  }
  Ints shape(std::ranges::max(operands, {}, &Layout::rank).rank(), 1);
  for (const Layout& operand : operands) {
    std::transform(operand.shape.rbegin(), operand.shape.rend(), shape.rbegin(), shape.rbegin(), std::ranges::max);
  }
  std::vector<Layout> spread;
  for (const Layout& operand : operands) spread.push_back(broadcast(operand, shape));
  return dense_layout(type, shape, order_of(spread));
}

Layout broadcast(const Layout& layout, const Ints& shape) {
  Layout result{layout.type, shape, Ints(shape.size()), layout.offset};
  const int added = result.rank() - layout.rank();
  require(added >= 0, "its shapes do not broadcast");
  for (int axis = 0; axis < layout.rank(); ++axis) {
    const bool stays = layout.shape[axis] == shape[added + axis];
    require(stays || layout.shape[axis] == 1, "its shapes do not broadcast");
    result.strides[added + axis] = stays ? layout.strides[axis] : Int(0);
  }
  return result;
}

std::optional<Layout> reshaped(const Layout& layout, const Ints& shape) {
  Layout result{layout.type, shape, Ints(shape.size(), 1), layout.offset};
  require(result.count() == layout.count(), "a reshape changes the number of elements");
  // Each run of axes that is evenly strided must be shared out among whole axes of the new shape.
  int next = result.rank() - 1;
  for (int inner = layout.rank() - 1; inner >= 0;) {
    const Int step = layout.strides[inner];
    Int run = layout.shape[inner--], covered = 1;
    while (inner >= 0 && (layout.shape[inner] == 1 || layout.strides[inner] == run * step))
      run *= layout.shape[inner--];
    for (; next >= 0 && (covered < run || shape[next] == 1); covered *= shape[next--]) {
      result.strides[next] = covered * step;
    }
    if (covered != run) return {};
  }
  return result;
}

Range range_of(Int size, Int start, Int stop, Int step) {
  const auto inside = [&](Int place) { return std::clamp<Int>(place < 0 ? place + size : place, 0, size); };
  return {inside(start), ceil_div(std::max<Int>(inside(stop) - inside(start), 0), step), step};
}

Layout sliced(Layout x, Int axis, const Range& range) {
  x.offset += range.start * x.strides[axis];
  x.shape[axis] = range.length;
  x.strides[axis] *= range.step;
  return x;
}

}  // namespace epifuse::program
