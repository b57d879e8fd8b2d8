// Lays out the operators that only derivatives have. Their sums are in a fixed order, which need not be eager's.
#include <algorithm>
#include <ranges>
#include <tuple>
#include <utility>

#include "ir/pointwise.hpp"
#include "ir/region.hpp"

namespace epifuse::program {
namespace {

constexpr std::int64_t kShortAxis = 8, kMostTurns = 64;

// The first pass over a large tensor must leave enough threads to fill a GPU, and few enough sums to be cheap.
Int first_turns(Int length, Int count) {
  return length <= 2 * kShortAxis ? length
                                  : std::clamp<Int>(count >> 21, kShortAxis, std::min<Int>(length, kMostTurns));
}

Int later_turns(Int length) {
  return length <= kMostTurns ? length : std::min<Int>(Int::apply(Arithmetic::square_root, length) + 1, kMostTurns);
}

// The longest of those that are summed, but the innermost only if it is alone.
int axis_to_sum(const Layout& x, const Ints& target) {
  const int innermost = memory_order(x).front();
  return std::ranges::max(row_major(x.rank()), {}, [&](int axis) {
    return std::tuple(x.shape[axis] != target[axis], axis != innermost, x.shape[axis]);
  });
}

// Joins neighbouring axes that are both summed, in `shape` and in `target`.
void join_summed_axes(Ints& shape, Ints& target) {
  for (auto axis = std::ssize(shape) - 1; axis > 0; --axis) {
    if (target[axis] != 1 || target[axis - 1] != 1) continue;
    shape[axis - 1] *= shape[axis];
    shape.erase(shape.begin() + axis);
    target.erase(target.begin() + axis);
  }
}

Layout without_margins(Layout x, const Ints& margins) {
  for (int side = 0; side < std::ssize(margins); side += 2) {
    const int axis = x.rank() - 1 - side / 2;
    x = sliced(x, axis, {margins[side], x.shape[axis] - margins[side] - margins[side + 1], 1});
  }
  return x;
}

Type arithmetic_of(const Layout& x) { return x.type == Type::float64 ? x.type : Type::float32; }

}  // namespace

int Region::place_backward(const Value& value) {
  const int first = value.inputs[0];
  const Layout x = values[first].layout, model = values[value.inputs.back()].layout;
  switch (value.op) {
    case Op::averaged:
      return averaged(first, model.count());
    case Op::group_moments:
      return group_moments(first, value.sizes[0]);
    case Op::summed:
      return summed(first, model, value.sizes[0] != 0);
    case Op::reshaped_as:
      return reshape(first, model.shape);
    case Op::part: {
      const Int axis = value.sizes[0];
      Range range{0, 0, 1};
      for (Int at = 0; at <= value.sizes[1]; ++at)
        range.start += std::exchange(range.length, values[value.inputs[1 + at]].layout.shape[axis]);
      return view(first, sliced(x, axis, range));
    }
    case Op::cropped:
      return view(first, without_margins(x, value.sizes));
    case Op::restrided:
      return restrided(first, {value.layout.type, model.shape, model.strides});
    case Op::model:
      return add({Op::model, model_layout(value)});
    default: {
      const Layout wanted = layout_like(model.type, model);
      // Eager hands on a part of a gradient with its gaps, so a copy would have to have them too.
      const bool is_a_part = values[owner(first)].op == Op::input && x.span() > x.count();
      return x.type == model.type && (is_a_part || is_dense(x, memory_order(wanted)))
                 ? first
                 : add({Op::copy, wanted, {first}});
    }
  }
}

int Region::restrided(int id, const Layout& wanted) {
  Layout x = values[id].layout, stored = wanted;
  bool is_there = x.type == wanted.type;
  for (int axis = 0; axis < x.rank(); ++axis) is_there &= x.shape[axis] == 1 || x.strides[axis] == wanted.strides[axis];
  if (is_there) return x.strides == wanted.strides ? id : view(id, {x.type, x.shape, wanted.strides, x.offset});
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (wanted.strides[axis] == 0) x.shape[axis] = stored.shape[axis] = 1;
  }
  if (stored == wanted) return add({Op::copy, wanted, {id}});
  return view(add({Op::copy, stored, {view(id, x)}}), wanted);
}

Layout Region::model_layout(const Value& value) const {
  std::vector<Layout> given;
  given.reserve(value.inputs.size());
  for (const int input : value.inputs) given.push_back(values[input].layout);
  const Layout &first = given.front(), &last = given.back();
  const bool is_channels_last = value.sizes[0] == static_cast<int>(Model::suggested) && looks_channels_last(first);
  switch (static_cast<Model>(std::int64_t{value.sizes[0]})) {
    case Model::pointwise:
      return pointwise_layout(first.type, given);
    case Model::preserved:
      return layout_like(first.type, first);
    case Model::expanded:
      return broadcast(first, last.shape);
    case Model::summed:
      if (first.shape == last.shape) return first;
      [[fallthrough]];
    default:
      return dense_layout(first.type, last.shape, (is_channels_last ? channels_last : row_major)(last.rank()));
  }
}

int Region::summed(int id, const Layout& model, bool has_short_axes) {
  const Layout x = values[id].layout;
  if (x.shape == model.shape) return id;
  Ints target = model.shape;
  target.insert(target.begin(), x.rank() - model.rank(), 1);

  // A width that the forward sums over is known to be the same at every length, and to suit a kernel.
  const bool is_row = std::ranges::any_of(values, [&](const Value& each) {
    return each.op == Op::reduce && !each.reduces_alone() && values[each.inputs[0]].layout.width() == x.width();
  });
  if (is_row && x.type != Type::float64 && target.back() == 1 && model.count() * x.width() == x.count())
    id = reduce(id, Combiner::sum, Summing::quickest);
  for (int axis = 0; axis < x.rank() && has_short_axes; ++axis) {
    if (values[id].layout.shape[axis] != target[axis] && x.shape[axis] <= kShortAxis) id = summed_inline(id, axis);
  }
  if (values[id].layout.shape == target) return reshape(id, model.shape);

  // Sums keep the order of their terms in memory, and from the first on they are seen in that order.
  const Layout terms = values[id].layout;
  const int first = axis_to_sum(terms, target);
  id = partial_sum(id, first, first_turns(terms.shape[first], terms.count()), model);
  const Order order = memory_order(terms);
  Ints shape, left;
  for (const int axis : order | std::views::reverse) {
    shape.push_back(values[id].layout.shape[axis]);
    left.push_back(target[axis]);
  }
  for (join_summed_axes(shape, left); shape != left; join_summed_axes(shape, left)) {
    id = view(id, dense_layout(values[id].layout.type, shape, row_major(static_cast<int>(shape.size()))));
    const int axis = axis_to_sum(values[id].layout, left);
    id = partial_sum(id, axis, later_turns(shape[axis]), model);
    shape = values[id].layout.shape;
  }
  return reshape(view(id, dense_layout(values[id].layout.type, target, order)), model.shape);
}

int Region::summed_inline(int id, int axis) {
  const Layout x = values[id].layout;
  int total = view(id, sliced(x, axis, {0, 1, 1}));
  for (Int at = 1; at < x.shape[axis]; ++at) {
    const int next = view(id, sliced(x, axis, {at, 1, 1}));
    total = pointwise(
        {.op = Op::pointwise, .layout = {arithmetic_of(x)}, .inputs = {total, next}, .row = row_named("add")});
  }
  return total;
}

// The last one rounds to the model's type, as eager does, so that no kernel is needed for that.
int Region::partial_sum(int id, int axis, Int turns, const Layout& model) {
  Layout sums = values[id].layout;
  sums.shape[axis] = ceil_div(sums.shape[axis], turns);
  const Type type = sums.count() == model.count() ? model.type : arithmetic_of(sums);
  return add({Op::partial_sum, dense_layout(type, sums.shape, memory_order(values[id].layout)), {id}, {axis, turns}});
}

}  // namespace epifuse::program
