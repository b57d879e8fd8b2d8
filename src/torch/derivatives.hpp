// The calls that a span may hold, each with its derivative. src/passes/span.hpp says how their arguments lie, and
// python/epifuse/_program/span_calls.py and span_products.py lay out the rest.
#pragma once

#include "passes/derive.hpp"
#include "torch/calls.hpp"

namespace epifuse::binding {

using Int = std::int64_t;
using MaybeTensors = std::vector<MaybeTensor>;

// The roles of a call's places.
struct Places {
  std::span<int> inputs, items;
};

inline bool has(int roles, program::Role role) { return (roles & role) != 0; }

struct Differentiable {
  std::string_view name;
  Tensors (*forward)(Arguments&);
  void (*roles)(Places);  // says what carries a gradient, and what backward needs
  Tensors (*backward)(Arguments&);
};

extern const Differentiable kLinears, kTransposed, kMlp, kMlpAfterConvolution, kBatches, kAttention, kConvolution,
    kDepthwise, kNormedConvolution, kStatistics, kBatchNorm, kEmbedding, kIndexSelect, kGather, kIndex;

// What every backward call's arguments start with.
struct Given {
  explicit Given(Arguments& arguments) : answered(arguments.next<program::Sizes>()) {
    const std::size_t count = (arguments.inputs_left() - answered.size()) / 2;
    seeds = arguments.next_few<MaybeTensor>(count);
    inputs = arguments.next_few<MaybeTensor>(answered.size());
    items = arguments.next_few<MaybeTensor>(count);
  }

  program::Sizes answered;
  MaybeTensors seeds, inputs, items;
};

inline Tensors those_there(std::span<const MaybeTensor> tensors) {
  Tensors there;
  for (const MaybeTensor& each : tensors) {
    if (each) there.push_back(*each);
  }
  return there;
}

// The options of a norm and the depthwise convolution after it.
struct NormedConvolution {
  static constexpr std::size_t kInputs = 5;  // x, the weight and bias, and the norm's

  // Its eps is the call's last scalar.
  explicit NormedConvolution(Arguments& arguments);

  // The result, and the norm's statistics.
  [[nodiscard]] Tensors run(std::span<const MaybeTensor> inputs) const;

  Int norm;
  ScalarType dtype;
  double eps;
};

// Finds a row of a span's forward or backward program.
const CallRow* span_row(std::string_view name);

// False for a chain, which has no fixed ones.
bool add_roles(const program::Node& call, std::span<int> roles);

}  // namespace epifuse::binding
