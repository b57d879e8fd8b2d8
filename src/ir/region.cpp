#include "ir/region.hpp"

#include <algorithm>
#include <map>

#include "core/errors.hpp"
#include "ir/pointwise.hpp"

namespace epifuse::program {
namespace {

constexpr std::int64_t kMostElements =
    (std::int64_t{1} << 31) - (std::int64_t{1} << 16);  // the last block may run past the end

Layout permuted(const Layout& x, const Ints& axes) {
  Layout result{.type = x.type, .offset = x.offset};
  for (const Int axis : axes) {
    result.shape.push_back(x.shape.at(axis));
    result.strides.push_back(x.strides[axis]);
  }
  return result;
}

Layout selected(Layout x, Int axis, Int index) {
  if (index < 0) index += x.shape.at(axis);
  require(index >= 0 && index < x.shape.at(axis), "an index is out of range");
  x.offset += index * x.strides[axis];
  x.shape.erase(x.shape.begin() + axis);
  x.strides.erase(x.strides.begin() + axis);
  return x;
}

Layout unsqueezed(Layout x, Int axis) {
  x.strides.insert(x.strides.begin() + axis, axis < x.rank() ? x.shape[axis] * x.strides[axis] : Int(1));
  x.shape.insert(x.shape.begin() + axis, 1);
  return x;
}

Layout expanded(const Layout& x, const Ints& shape) {
  Layout result = broadcast(x, shape);
  for (int axis = result.rank() - x.rank() - 1; axis >= 0 && x.rank() > 0; --axis) {
    if (shape[axis] == 1) result.strides[axis] = shape[axis + 1] * result.strides[axis + 1];
  }
  return result;
}

// Real pairs as complex numbers, and back.
Layout without_parts(const Layout& pairs) {
  Layout numbers = selected(pairs, pairs.rank() - 1, 0);
  for (Int& stride : numbers.strides) stride /= 2;
  return numbers;
}

Layout with_parts(Layout numbers) {
  for (Int& stride : numbers.strides) stride *= 2;
  numbers.shape.push_back(2);
  numbers.strides.push_back(1);
  return numbers;
}

}  // namespace

Region::Region(const Program& program, const Stage& stage, std::span<const Operand> operands, const Ints& sizes)
    : is_backward(program.is_backward) {
  std::map<int, int> ids{{kAbsent, kAbsent}};
  for (std::size_t at = 0; at < operands.size(); ++at) {
    ids[stage.inputs[at]] = add({.op = Op::input, .layout = operands[at].layout, .alignment = operands[at].alignment});
    classes.emplace_back(looks_channels_last(operands[at].layout));
  }
  for (const int id : stage.nodes) {
    const Node& node = program.nodes[id];
    Value value{
        .op = node.op, .layout = {node.type}, .scalar = node.scalars.empty() ? 0 : node.scalars[0], .row = node.row};
    for (const int input : node.inputs) value.inputs.push_back(ids.at(input));
    for (const Size& size : node.sizes) value.sizes.push_back(size.in(sizes));
    ids[id] = place(std::move(value));
  }
  for (const int id : stage.outputs) outputs.push_back(ids.at(id));
}

int Region::add(Value value) {
  const Layout& layout = value.layout;
  require(layout.type != Type::other, "a dtype is not one that kernels take");
  require(layout.count() > 0, "a tensor is empty");
  require(std::max(layout.count(), layout.span()) <= kMostElements, "a tensor spans 2^31 elements or more");
  values.push_back(std::move(value));
  return static_cast<int>(values.size()) - 1;
}

int Region::view(int of, Layout layout) { return add({Op::view, std::move(layout), {owner(of)}}); }

int Region::packed(int id, const Order& order, bool always) {
  const Layout& x = values[id].layout;
  return !always && is_dense(x, order) ? id : add({Op::copy, dense_layout(x.type, x.shape, order), {id}});
}

int Region::reshape(int id, const Ints& shape) {
  const Layout x = values[id].layout;
  if (auto same_memory = reshaped(x, shape)) return view(id, *same_memory);
  return view(packed(id, row_major(x.rank())), dense_layout(x.type, shape, row_major(static_cast<int>(shape.size()))));
}

int Region::pointwise(Value value) {
  std::vector<Layout> operands(kRows[value.row].shaping);
  for (std::size_t at = 0; at < operands.size(); ++at) operands[at] = values[value.inputs[at]].layout;
  value.layout = pointwise_layout(value.layout.type, operands);
  return add(std::move(value));
}

int Region::place(Value value) {
  if (value.op == Op::constant) return add(std::move(value));
  if (value.op == Op::arange) return add({Op::arange, dense_layout(Type::int64, value.sizes, row_major(1))});
  if (value.op >= Op::averaged) return place_backward(value);
  const int first = value.inputs.at(0);
  const Layout x = values[first].layout;
  const Ints& sizes = value.sizes;
  const Type type = value.layout.type;
  std::vector<Layout> operands;
  switch (value.op) {
    case Op::reshape:
      require(Layout{.shape = sizes}.count() == x.count(), "an axis is longer than its operator allows");
      require(value.scalar == 0 || reshaped(x, sizes), "a view does not fit its input's strides");
      return reshape(first, sizes);
    case Op::stored:
      if (is_backward || sizes.empty()) stored.push_back(owner(first));
      [[fallthrough]];
    case Op::detach:
    case Op::given:
      return view(first, x);
    case Op::composite:
      return first;
    case Op::folded:
      return is_dense(x, row_major(x.rank())) ? first : reshape(first, {x.count() / x.width(), x.width()});
    case Op::permute:
      return view(first, permuted(x, sizes));
    case Op::slice:
      return view(first, sliced(x, sizes[0], range_of(x.shape.at(sizes[0]), sizes[1], sizes[2], sizes[3])));
    case Op::select:
      return view(first, selected(x, sizes[0], sizes[1]));
    case Op::unsqueeze:
      return view(first, unsqueezed(x, sizes[0]));
    case Op::expand:
      return view(first, expanded(x, sizes));
    case Op::contiguous:
      return packed(first, sizes[0] != 0 ? channels_last(x.rank()) : row_major(x.rank()), sizes[1] != 0);
    case Op::copy:
      value.layout = layout_like(type, values[value.inputs.back()].layout);
      value.inputs.resize(1);
      break;
    case Op::scatter:
      value.layout = layout_like(type, x);
      break;
    case Op::gather:
      value.layout = dense_layout(type, values[value.inputs[1]].layout.shape, row_major(x.rank()));
      value.inputs.resize(2);
      break;
    case Op::pointwise:
      return pointwise(std::move(value));
    case Op::complex_product:
      for (const int input : value.inputs) operands.push_back(without_parts(values[input].layout));
      value.layout = with_parts(pointwise_layout(type, operands));
      break;
    case Op::cat:
      return concatenation(std::move(value));
    case Op::pad:
      return padded(value);
    case Op::reduce:
      return reduce(first, value.combiner(), value.summing(), type);
    case Op::mean:
    case Op::sum:
      return sizes.empty() ? along_rows(value) : down_columns(value);
    case Op::batch_norm:
      return batch_norm(value);
    default:
      return norm(std::move(value));
  }
  return add(std::move(value));
}

int Region::concatenation(Value value) {
  const Int axis = value.sizes[0];
  Ints shape = values[value.inputs[0]].layout.shape;
  shape.at(axis) = 0;
  bool is_channels_last = value.sizes[1] != 0;
  for (const int part : value.inputs) {
    shape[axis] += values[part].layout.shape.at(axis);
    is_channels_last = is_channels_last && looks_channels_last(values[part].layout);
  }
  const auto rank = static_cast<int>(shape.size());
  value.layout = dense_layout(value.layout.type, shape, is_channels_last ? channels_last(rank) : row_major(rank));
  return add(std::move(value));
}

int Region::padded(const Value& value) {
  int result = value.inputs[0];
  const Layout x = values[result].layout;
  const Order order = looks_channels_last(x) ? channels_last(x.rank()) : row_major(x.rank());
  for (int side = 0; side < std::ssize(value.sizes); ++side) {
    if (value.sizes[side] == 0) continue;
    const int axis = x.rank() - 1 - side / 2;
    Ints shape = values[result].layout.shape, margin = shape;
    margin.at(axis) = value.sizes[side];
    shape[axis] += value.sizes[side];
    const int filled = add({Op::copy, dense_layout(x.type, margin, order), {value.inputs[1]}});
    const std::vector parts = side % 2 == 0 ? std::vector{filled, result} : std::vector{result, filled};
    result = add({Op::cat, dense_layout(x.type, shape, order), parts, {axis}});
  }
  return result;
}

// Eager sums in another order where it cannot load vectors.
void Region::require_aligned(int id, Int elements) const {
  const Layout& x = values[id].layout;
  bool is_aligned = x.offset % elements == 0 && x.width() % elements == 0 &&
                    values[owner(id)].alignment % (elements * size_of(x.type)) == 0;
  for (int axis = 0; axis + 1 < x.rank(); ++axis) is_aligned &= x.shape[axis] == 1 || x.strides[axis] % elements == 0;
  require(is_aligned, "its rows are not aligned to %lld elements", static_cast<long long>(elements));
}

// For a sum over runs of `length` elements. Counts go by their power of two and by what divides them.
void Region::classify(int id, Int length) {
  const Layout& x = values[id].layout;
  const Int pixels = x.rank() > 2 && length != x.width() ? x.count() / (x.shape[0] * x.shape[1]) : length;
  for (const Int count : {x.count() / length, length}) classes.push_back(bit_width(count));
  classes.insert(classes.end(), {gcd(length, kAlignment), gcd(pixels, kAlignment),
                                 gcd(values[owner(id)].alignment, x.offset * size_of(x.type)),
                                 static_cast<Int>(looks_channels_last(x))});
}

int Region::reduce(int id, Combiner combiner, Summing summing, Type type) {
  Ints shape = values[id].layout.shape;
  shape.back() = combiner == Combiner::moments ? 2 : 1;
  const Layout layout = dense_layout(type, shape, row_major(values[id].layout.rank()));
  return add({Op::reduce, layout, {id}, {static_cast<int>(combiner), static_cast<int>(summing)}});
}

int Region::averaged(int sums, Int terms) {
  const Int bits = Int::apply(Arithmetic::float_quotient, values[sums].layout.count(), terms);
  const int share = add({.op = Op::constant, .sizes = {bits}});
  return pointwise({.op = Op::pointwise, .inputs = {sums, share}, .row = row_named("mul")});
}

int Region::along_rows(const Value& value) {
  const Layout x = values[value.inputs[0]].layout;
  require(x.width() > 1 && x.strides.back() == 1, "it sums along an axis that is not contiguous");
  for (int axis = 0; axis + 1 < x.rank(); ++axis) {
    require(x.shape[axis] == 1 || x.strides[axis] > 1, "it sums rows that overlap");
  }
  if (x.width() >= 128) require_aligned(value.inputs[0], kAlignment / size_of(x.type));
  // Eager halves its input until each piece spans less than 2^31 bytes, and few rows have an order of their own.
  const Int pieces = (x.span() - x.offset) * size_of(x.type) >> 31;
  require(x.count() / x.width() >= 512 * pieces, "it sums a few rows that span 2 GiB");
  classify(value.inputs[0], x.width());
  classes.push_back(pieces);
  return reduce(value.inputs[0], value.op == Op::sum ? Combiner::sum : Combiner::mean, Summing::as_sum,
                value.layout.type);
}

// The axis is dealt out to one thread or several, as PyTorch's Reduce.cuh does, and each deals its terms to four sums.
int Region::down_columns(const Value& value) {
  constexpr std::int64_t kSums = 4, kMostInline = 16, kMostThreads = 16;
  int terms = value.inputs[0];
  const Layout x = values[terms].layout;
  const Int length = x.shape[1], columns = x.count() / length, bytes = size_of(x.type);
  require(is_dense(x, row_major(3)) && x.width() > 1, "it sums over a tensor with gaps");
  require(x.count() * bytes < std::int64_t{1} << 31, "it sums over 2 GiB");
  const Int vector = gcd(gcd(x.width(), 4), gcd(x.offset, values[owner(terms)].alignment / bytes));
  const auto power = [](Int most) { return 1 << (bit_width(most) - 1); };
  const Int height = std::min(power(length), 512 / vector / power(std::min<Int>(columns / vector, 32)));
  const Int threads = length >= std::min<Int>(16 * height, 256) ? height : Int(1), ways = kSums * threads;
  require(threads <= kMostThreads && ceil_div(length, threads) < 256, "it sums a few long columns");
  classify(terms, length);
  classes.push_back(threads);

  const auto apply = [&](std::string_view row, int a, int b) {
    return pointwise({.op = Op::pointwise, .inputs = {a, b}, .row = row_named(row)});
  };
  if (length > kMostInline) {
    const Layout sums = dense_layout(Type::float32, {x.shape[0], ways, x.width()}, row_major(3));
    terms = add({Op::partial_sum, sums, {terms}, {1, ceil_div(length, ways)}});
  }
  const Layout left = values[terms].layout;
  const int zero = constant(0);
  std::vector<int> totals(threads, zero);
  for (Int way = 0; way < std::min(ways, length); ++way) {
    int sum = zero;
    for (Int at = way; at < left.shape[1]; at += ways)
      sum = apply("add", sum, view(terms, sliced(left, 1, {at, 1, 1})));
    totals[way % threads] = way < threads ? sum : apply("add", totals[way % threads], sum);
  }
  for (Int offset = threads / 2; offset > 0; offset /= 2) {
    for (Int at = 0; at < offset; ++at) totals[at] = apply("add", totals[at], totals[at + offset]);
  }
  if (value.op == Op::mean) totals[0] = averaged(totals[0], x.count());
  return add({Op::copy, dense_layout(value.layout.type, {x.shape[0], 1, x.width()}, row_major(3)), {totals[0]}});
}

}  // namespace epifuse::program
