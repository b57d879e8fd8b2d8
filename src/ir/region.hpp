// One stage of a program, with the layout that eager gives each of its values for these inputs.
#pragma once

#include "ir/layout.hpp"

namespace epifuse::program {

inline constexpr std::int64_t kAlignment = 16;  // in bytes: of the widest access, and the least that a new tensor has

struct Operand {
  Layout layout;
  Int alignment = kAlignment;
};

// A view has one input, which owns the memory that its layout speaks of. All other layouts are dense or the caller's.
struct Value {
  Op op;
  Layout layout;
  std::vector<int> inputs;
  Ints sizes;
  double scalar = 0;
  int row = kAbsent;
  Int alignment = kAlignment;
  int norm = kAbsent;  // the result of the norm that it is a step of

  [[nodiscard]] Combiner combiner() const { return static_cast<Combiner>(std::int64_t{sizes[0]}); }
  [[nodiscard]] Summing summing() const { return static_cast<Summing>(std::int64_t{sizes[1]}); }
  // Its kernel does nothing else.
  [[nodiscard]] bool reduces_alone() const { return op == Op::reduce && summing() == Summing::as_group_norm; }
  // A copy that is made for backward to read.
  [[nodiscard]] bool is_snapshot() const { return op == Op::copy && !sizes.empty(); }
};

// Its first values are the operands. It refuses what no kernel could do with eager's bits.
class Region {
 public:
  Region(const Program& program, const Stage& stage, std::span<const Operand> operands, const Ints& sizes);

  const Value& operator[](int id) const { return values[id]; }
  [[nodiscard]] int owner(int id) const { return values[id].op == Op::view ? values[id].inputs[0] : id; }
  // A norm's steps are never stored, and so stand or fall with its result.
  [[nodiscard]] int unit(int id) const { return values[id].norm == kAbsent ? id : values[id].norm; }

  std::vector<Value> values;
  std::vector<int> outputs, stored;
  Ints classes;  // whatever may make eager choose another kernel or layout, though ours stays the same
  bool is_backward;

 private:
  int add(Value value);
  int view(int of, Layout layout);
  int packed(int id, const Order& order, bool always = false);
  int reshape(int id, const Ints& shape);
  int pointwise(Value value);
  int place(Value value);
  int concatenation(Value value);
  int padded(const Value& value);
  int constant(double number) { return add({.op = Op::constant, .scalar = number}); }
  int reduce(int id, Combiner combiner, Summing summing, Type type = Type::float32);
  int averaged(int sums, Int terms);
  int along_rows(const Value& value);
  int down_columns(const Value& value);
  void require_aligned(int id, Int elements) const;
  void classify(int id, Int length);

  // In region_norms.cpp.
  int norm(Value value);
  int row_norm(const Value& value);
  int softmax(const Value& value);
  int group_norm(const Value& value);
  int group_moments(int id, Int groups);
  int batch_norm(const Value& value);
  int step(std::string_view row, int like, std::vector<int> operands);
  int inverse_deviation(int variance, double eps);
  int along_channels(int vector, int rank, double otherwise);
  int end_norm(int first_part, int last_part, Layout layout);

  // In region_backward.cpp.
  int place_backward(const Value& value);
  int restrided(int id, const Layout& wanted);
  [[nodiscard]] Layout model_layout(const Value& value) const;
  int summed(int id, const Layout& model, bool has_short_axes);
  int summed_inline(int id, int axis);
  int partial_sum(int id, int axis, Int turns, const Layout& model);
};

}  // namespace epifuse::program
