#include "codegen/lower.hpp"

#include <algorithm>
#include <bit>
#include <limits>

namespace epifuse::program {
namespace {

// The launch that PyTorch's Reduce.cuh picks for `rows` contiguous rows.
Fold sum_order(Type type, Int rows, Int length) {
  constexpr std::int64_t kThreads = 512;
  const auto power = [&](Int most) { return 1 << (bit_width(std::min<Int>(most, kThreads)) - 1); };
  const Int vector = length >= 128 ? kAlignment / size_of(type) : 1, across = power(length / vector);
  const Int height = std::min(power(rows), kThreads / std::min<Int>(across, 32));
  const Int width = std::min(across, kThreads / height);
  const bool shares_rows = ceil_div(length, width) >= std::min<Int>(16 * height, 256);
  return {Fold::Kind::sum, static_cast<int>(length), static_cast<int>(vector), static_cast<int>(width),
          static_cast<int>(shares_rows ? height : Int(1))};
}

Fold order_of(const Value& reduce, const Layout& x) {
  if (reduce.summing() == Summing::as_sum) return sum_order(x.type, x.count() / x.width(), x.width());
  const auto length = static_cast<int>(x.width());
  if (reduce.summing() == Summing::as_norm)
    return {reduce.combiner() == Combiner::mean_square ? Fold::Kind::squares : Fold::Kind::moments, length, 4, 32, 4};
  // Eager's softmax gives every so many elements to each of up to 32 lanes, or for a long row to those of 32 warps.
  const int lanes = std::min(32, static_cast<int>(std::bit_ceil<unsigned>(length)));
  return {Fold::Kind::serial_sum, length, 1, lanes, length <= 2048 ? 1 : 32};
}

Coordinates broadcast_at(const Layout& operand, const Coordinates& at) {
  Coordinates own(at.end() - operand.rank(), at.end());
  for (int axis = 0; axis < operand.rank(); ++axis) {
    if (operand.shape[axis] == 1) own[axis] = {};
  }
  return own;
}

}  // namespace

int Lowering::key_of(const Coordinates& at) {
  return keys_.try_emplace(at, static_cast<int>(keys_.size())).first->second;
}

Coordinates Lowering::input_at(int id, int input, const Coordinates& at) {
  const Layout& x = region_[input].layout;
  if (region_[id].op != Op::view) return broadcast_at(x, at);
  return kernel_.indices.locate(place_in(region_[id].layout, at), x.shape, memory_order(x));
}

int Lowering::value_at(int id, const Coordinates& at) {
  const std::pair key(id, key_of(at));
  if (const auto found = values_.find(key); found != values_.end()) return found->second;
  const int result = work_out(id, at);
  return values_[key] = result;
}

int Lowering::work_out(int id, const Coordinates& at) {
  const Value& value = region_[id];
  const Type type = value.layout.type;
  if (const int owner = region_.owner(id); buffers_[owner] != kAbsent) {
    return tape.load(tape.buffer({buffers_[owner], type, region_[owner].alignment}),
                     kernel_.indices.address(value.layout, at));
  }
  switch (value.op) {
    case Op::constant:
      if (value.sizes.empty()) return tape.constant(value.scalar, type);
      if (type != Type::int64) return tape.argument(value.sizes[0]);  // a float's bits
      return value.scalar != 0 ? length(value.sizes[0]) : tape.integer(value.sizes[0]);
    case Op::arange:
      return tape.position(at[0]);
    case Op::gather:
      return gather(value, at);
    case Op::pointwise:
      return tape.round(pointwise(id, at), type);
    case Op::cat:
      return concatenation(value, at);
    case Op::scatter:
      return scatter(id, at);
    case Op::complex_product:
      return complex_product(id, at);
    case Op::reduce:
      return tape.round(reduce(id, at), type);
    default:
      return tape.round(operand(id, value.inputs[0], at), type);
  }
}

int Lowering::length(Int number) {
  using Limits = std::numeric_limits<std::int32_t>;
  return number >= Limits::min() && number <= Limits::max() ? tape.argument(number, Type::int32) : tape.integer(number);
}

// A constant keeps its own type, since eager does not round Python's numbers to a 16-bit result's.
int Lowering::pointwise(int id, const Coordinates& at) {
  const Value& value = region_[id];
  const Type type = value.layout.type;
  bool in_double = type == Type::float64;
  std::vector<int> operands;
  for (const int input : value.inputs) {
    const int given = operand(id, input, at);
    operands.push_back(type == Type::boolean || region_[input].op == Op::constant ? given : tape.round(given, type));
    in_double = in_double || (type == Type::boolean && tape.is_double(given));
  }
  if (type == Type::boolean && tape.is_integer(operands[0]))
    operands = {tape.compare(operands[0], operands[1]), tape.constant(0)};
  return tape.apply(value.row, std::move(operands), in_double);
}

int Lowering::concatenation(const Value& value, const Coordinates& at) {
  const Int axis = value.sizes[0];
  int result = kAbsent;
  Int end = value.layout.shape[axis];
  for (auto part = value.inputs.rbegin(); part != value.inputs.rend(); ++part) {
    const Int length = region_[*part].layout.shape[axis], start = end - length;
    const bool is_reached = at[axis].constant < end && kernel_.indices.most(at[axis]) >= start;
    if (is_reached) {
      Coordinates own = at;
      own[axis] = kernel_.indices.within(at[axis] + -start, length);
      const int element = tape.round(value_at(*part, own), value.layout.type);
      result = result == kAbsent ? element : tape.choose(tape.below(at[axis], end), element, result);
    }
    end = start;
  }
  return result;
}

int Lowering::scatter(int id, const Coordinates& at) {
  const Value& value = region_[id];
  std::vector<std::pair<int, bool>> tests;  // each must come out so, for the element to be in the slice
  Coordinates inside = at;
  for (Int axis = 0; 3 * axis < std::ssize(value.sizes); ++axis) {
    const Int* bounds = &value.sizes[3 * axis];
    const auto [start, length, step] = range_of(value.layout.shape[axis], bounds[0], bounds[1], bounds[2]);
    if (length == value.layout.shape[axis]) continue;
    const auto [turn, phase] = kernel_.indices.divide(at[axis], step);
    tests.insert(tests.end(), {{tape.below(phase, start % step), false},
                               {tape.below(phase, start % step + 1), true},
                               {tape.below(turn, start / step), false},
                               {tape.below(turn, start / step + length), true}});
    inside[axis] = kernel_.indices.within(turn + -(start / step), std::max<Int>(length, 1));
  }
  const auto fails = [&](const auto& test) { return tape.truth(test.first) == !test.second; };
  if (std::ranges::any_of(tests, fails)) return value_at(value.inputs[0], at);
  int result = tape.round(operand(id, value.inputs[1], inside), value.layout.type);
  for (const auto& [test, wanted] : tests) {
    if (tape.truth(test)) continue;
    const int old = value_at(value.inputs[0], at);
    result = wanted ? tape.choose(test, result, old) : tape.choose(test, old, result);
  }
  return result;
}

int Lowering::gather(const Value& value, Coordinates at) {
  const Int axis = value.sizes[0], count = region_[value.inputs[0]].layout.shape[axis];
  int index = value_at(value.inputs[1], at);
  if (value.sizes[1] != 0) {
    const int is_negative = tape.apply("lt", {tape.compare(index, tape.integer(0)), tape.constant(0)});
    index = tape.choose(is_negative, tape.apply("whole_add", {index, length(count)}), index);
  }
  at[axis] = tape.pick(index, count);
  return value_at(value.inputs[0], at);
}

int Lowering::complex_product(int id, Coordinates at) {
  const Value& value = region_[id];
  const bool in_double = value.layout.type == Type::float64;
  const int is_real = tape.below(at.back(), 1);
  const auto part = [&](int input, Int imaginary) {
    at.back() = imaginary;
    return tape.round(operand(id, value.inputs[input], at), value.layout.type);
  };
  const int a = part(0, 0), b = part(0, 1), c = part(1, 0);
  const int d = value.sizes.empty() ? part(1, 1) : tape.apply("neg", {part(1, 1)}, in_double);
  const auto real = [&] {
    return tape.apply("addcmul", {tape.apply("neg", {tape.apply("mul", {b, d}, in_double)}, in_double), a, c},
                      in_double);
  };
  const auto imaginary = [&] { return tape.apply("addcmul", {tape.apply("mul", {b, c}, in_double), a, d}, in_double); };
  if (const std::optional<bool> known = tape.truth(is_real)) return *known ? real() : imaginary();
  const int first = real();
  return tape.choose(is_real, first, imaginary());
}

std::vector<Stored> Lowering::row_at(int id, Coordinates at) {
  const auto varies = [&](const Index& each) { return kernel_.indices.varies(each); };
  const int x = region_[id].inputs[0];
  const Int length = region_[x].layout.width();
  // Coordinates that differ within a thread would each take a fold of their own.
  if (length != share_->row_length || ++rows_taken_[id] > 2 || std::ranges::any_of(at, varies))
    throw NeedsOwnKernel{id};

  std::vector<Stored> row;
  for (std::size_t place = 0; place < share_->columns.size(); ++place) {
    at.back() = share_->columns[place];
    const int is_live = tape.below(share_->unclamped[place], length);
    row.push_back({at.back(), value_at(x, at), tape.truth(is_live) ? kAbsent : is_live});
  }
  return row;
}

int Lowering::fold(int id, const Coordinates& at, const Fold& order) {
  const std::tuple key(region_[id].inputs[0], order.kind, key_of(at));
  if (const auto found = folds_.find(key); found != folds_.end()) return found->second;
  tape.store(kSharedRow, row_at(id, at));
  return folds_[key] = tape.fold(order);
}

// In whatever order is quickest.
int Lowering::total_of(const std::vector<Stored>& row) {
  int total = kAbsent;
  for (const Stored& each : row) {
    const int term = each.is_live == kAbsent ? each.value : tape.choose(each.is_live, each.value, tape.constant(0));
    total = total == kAbsent ? term : tape.apply("add", {total, term});
  }
  return tape.team_sum(total);
}

int Lowering::largest_of(const std::vector<Stored>& row) {
  int most = row[0].value;
  for (const Stored& each : std::span(row).subspan(1)) most = tape.apply("maximum", {most, each.value});
  return tape.team_max(most);
}

int Lowering::reduce(int id, Coordinates at) {
  if (share_ == nullptr) return tape.constant(0);
  at.back() = {};
  const Value& value = region_[id];
  const Layout& x = region_[value.inputs[0]].layout;
  if (value.combiner() == Combiner::maximum) return largest_of(row_at(id, at));
  const bool is_quickest = value.summing() == Summing::quickest;
  const int total = is_quickest ? total_of(row_at(id, at)) : fold(id, at, order_of(value, x));
  if (value.combiner() == Combiner::sum) return total;
  if (is_quickest) return tape.apply("mul", {total, tape.constant(1 / static_cast<double>(x.width()))});
  if (value.summing() == Summing::as_sum)  // this quotient changes with the length, unless the width is a power of two
    return tape.apply("mul",
                      {total, tape.argument(Int::apply(Arithmetic::float_quotient, x.count() / x.width(), x.count()))});
  if (value.combiner() == Combiner::mean) return tape.mean(total);
  return tape.apply("div", {total, tape.constant(static_cast<double>(x.width()))});
}

}  // namespace epifuse::program
