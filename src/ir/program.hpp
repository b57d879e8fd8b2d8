// A block of a model as a small typed graph, with a node wherever eager rounds. It holds no shapes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ir/int.hpp"

namespace epifuse::program {

// Kernels write the first six and boolean, and read all but `other`.
enum class Type : std::uint8_t {
  float32,
  float16,
  bfloat16,
  float64,
  int32,
  int64,
  uint8,
  boolean,
  float8_e4m3fn,
  float8_e5m2,
  other
};

const char* name_of(Type type);
Type type_named(std::string_view name);
int size_of(Type type);
inline bool is_whole(Type type) { return type == Type::int32 || type == Type::int64; }

// After each: its inputs; its sizes; its scalar.
enum class Op : std::uint8_t {
  input,
  constant,         // ; the value of an int64; that of any other, or whether the int64 changes between calls
  arange,           // ; the length
  call,             // into PyTorch or our GEMM. Its results are the items that follow it
  item,             //
  reshape,          // x; the shape; whether it must not copy. A view where eager's is
  permute,          // x; the axes
  slice,            // x; axis, start, stop and step, as Python reads them
  select,           // x; axis and index
  unsqueeze,        // x; axis
  expand,           // x; the shape
  contiguous,       // x; whether channels-last, and whether it copies even what is so already
  copy,             // x, and the tensor whose layout it takes; if anything, it is a snapshot. It broadcasts and casts
  cat,              // the parts; axis, and whether it may be channels-last
  pad,              // x and a constant; for each axis from the last, how many come before and after
  scatter,          // x and the values of a slice of it; start, stop and step for each axis, up to some
  gather,           // x, indices of its rank, and any that undo them; axis, and whether they may be negative
  pointwise,        // the operands of a row of pointwise.hpp
  complex_product,  // two tensors, with real and imaginary parts last; if anything, the second is conjugated
  reduce,           // x; a Combiner and a Summing. Over the last axis, which stays. The next seven are made of it
  layer_norm,       // x, weight and bias; ; eps
  rms_norm,         // x and weight; ; eps
  group_norm,       // x, weight and bias; groups, whether statistics are rounded, batch, group's width, pixels; eps
  mean,             // x; if anything, it is over the second of three axes, and else over the last. That axis stays
  sum,              //
  softmax,          // x; whether a row of -inf gives zeros. Over the last axis
  log_softmax,      // x
  batch_norm,       // x, mean, variance, weight, bias; whether it is cuDNN's, x's rank, whether those two are x's; eps
  detach,           // x
  stored,           // x; if anything, only in a derivative. Here x is read from memory, and not worked out again
  given,            // values that PyTorch has made, and our way to them, which only a derivative takes
  composite,        // a result, and what eager's one operator makes it of; a Derivation, and whether windows overlap
  folded,           // x: as it is if contiguous, and else reshaped to a matrix
  // Only derivatives have these. Of a `model` they read the layout alone.
  averaged,       // sums, and a model of what was summed
  summed,         // x, and a model that broadcasts to it; whether short axes are there at every length
  reshaped_as,    // x, and a model with as many elements
  part,           // x, and models that it is the concatenation of; the axis, and which of them
  cropped,        // x; the margins, as `pad` has them
  ordered_as,     // x and a model. A copy with the model's order of axes, unless x is as good as it is
  restrided,      // x and a model. The same with the model's very strides
  model,          // models; a Model, which says how its layout follows from theirs. It has no elements
  group_moments,  // x; groups. The `reduce` that a group norm starts with
  // The planner makes these.
  view,
  partial_sum,  // x; an axis, and the turns: element i is the sum of i, i + n, i + 2n and so on, n being its own length
};

// The last gives two numbers.
enum class Combiner : std::uint8_t { sum, mean, mean_square, variance, maximum, moments };

// The order of the terms: any, or that of one of eager's kernels.
enum class Summing : std::uint8_t { quickest, as_sum, as_norm, as_softmax, as_group_norm };

enum class Model : std::uint8_t {
  pointwise,   // of an operator on all of them
  contiguous,  // in the shape of the first
  suggested,   // the same, or channels-last if the first looks so
  preserved,   // of a cast of the first
  expanded,    // the first, broadcast to the second
  summed,      // the first if it has the second's shape, and else that shape, contiguous
};

// Which of eager's formulas lays out the gradients of a composite's operands.
enum class Derivation : std::uint8_t { contiguous, pooling, upsampling, sum, mean };

inline constexpr int kAbsent = -1;

// A number, or the place of one among the sizes that come with each run.
struct Size {
  std::int64_t value;
  bool is_place;

  template <class Number>
  [[nodiscard]] Number in(const std::vector<Number>& sizes) const {
    return is_place ? sizes.at(value) : Number(value);
  }
};

template <class Choice>
constexpr Size size_for(Choice choice) {
  return {static_cast<std::int64_t>(choice), false};
}

struct Node {
  std::string name;
  Type type;
  std::vector<int> inputs;
  std::vector<Size> sizes;
  std::vector<double> scalars;
  Op op = Op::call;
  int row = kAbsent;  // of pointwise.hpp
};

// One call, or the operators that the next call waits for.
struct Stage {
  std::vector<int> nodes, inputs, outputs;
  std::vector<int> spent;  // the values that nothing reads after it
  bool is_call = false;
};

class Program {
 public:
  // A name that starts with "call " is a call; any other must be an operator's. Returns the node's number.
  int add(Node node);

  // Cuts the graph into stages. Calls keep their order, and all else runs as late as it can, beside its readers.
  void finish(std::vector<int> results);

  std::vector<Node> nodes;
  std::vector<int> inputs, outputs;
  std::vector<Stage> stages;
  bool is_backward = false;
};

// A line for each node of the stage.
std::string describe(const Program& program, const Stage& stage);

}  // namespace epifuse::program
