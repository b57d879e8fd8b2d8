// Turns "this value at these coordinates" into instructions, by following the value back to memory.
#pragma once

#include "codegen/tape.hpp"
#include "codegen/threads.hpp"
#include "ir/region.hpp"

namespace epifuse::program {

// Thrown where a value cannot be worked out inside its reader's kernel, and so needs its own.
struct NeedsOwnKernel {
  int value;
};

class Lowering {
 public:
  // `buffers` has, for each value, the plan's buffer that this kernel reads it from, or kAbsent. With no `share` it
  // only probes: rows are not summed.
  Lowering(const Region& region, const std::vector<int>& buffers, Kernel& kernel, const Share* share)
      : tape(kernel), region_(region), buffers_(buffers), kernel_(kernel), share_(share) {}

  int value_at(int id, const Coordinates& at);

  // Where a view, or an operator that goes element by element, reads this input.
  Coordinates input_at(int id, int input, const Coordinates& at);

  Tape tape;

 private:
  int work_out(int id, const Coordinates& at);
  int operand(int id, int input, const Coordinates& at) { return value_at(input, input_at(id, input, at)); }
  int length(Int number);
  int pointwise(int id, const Coordinates& at);
  int concatenation(const Value& value, const Coordinates& at);
  int scatter(int id, const Coordinates& at);
  int gather(const Value& value, Coordinates at);
  int complex_product(int id, Coordinates at);
  int reduce(int id, Coordinates at);
  // This thread's part of the row at these coordinates of the value's input.
  std::vector<Stored> row_at(int id, Coordinates at);
  int total_of(const std::vector<Stored>& row);
  int largest_of(const std::vector<Stored>& row);
  int fold(int id, const Coordinates& at, const Fold& order);
  int key_of(const Coordinates& at);

  const Region& region_;
  const std::vector<int>& buffers_;
  Kernel& kernel_;
  const Share* share_;
  std::map<Coordinates, int> keys_;
  std::map<std::pair<int, int>, int> values_;
  std::map<std::tuple<int, Fold::Kind, int>, int> folds_;  // by what is folded. One serves a mean and a variance
  std::map<int, int> rows_taken_;                          // by each `reduce`
};

}  // namespace epifuse::program
