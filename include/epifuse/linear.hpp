// Matrix products with their epilogue in one kernel.
//
// These need a GPU of compute capability 7.5, 8.x, 9.0 or 12.x; float16, or from 8.0 on bfloat16; and matrices whose
// rows are contiguous and start at multiples of 16 bytes. Where `query` says unsupported, call your own GEMM and then
// Elementwise.
#pragma once

#include <span>

#include "epifuse/elementwise.hpp"

namespace epifuse {

// One linear layer: weight is [N, K], bias [N] or left out, and out [M, N].
struct Projection {
  View weight{}, bias{}, out{};
};

// out = epilogue(layer(x), value(x)), with x of [M, K]. With a `value`, `layer` is the gate.
// The projections' own `out` may be left out; where set, they get the pre-activations that backward needs.
struct Linear {
  View x{};
  Projection layer{}, value{};
  View out{};
  Epilogue epilogue{};
  bool late_bias = false;  // round the product before the bias is added, as separate kernels would
};

// Several layers on one input.
struct MultiLinear {
  View x{};
  std::span<const Projection> layers{};
  bool late_bias = false;
};

// ElementwiseBackward for grad_out = grad_next * next_weight, which is never stored.
// `forward` holds [M, N] pre-activations and no bias; grad_next is [M, P] and next_weight [P, N].
struct LinearBackward {
  Elementwise forward{};
  View grad_next{}, next_weight{};
  EpilogueGradients grads{};
};

EPIFUSE_API Support query(const Linear& call, const Context& context);
EPIFUSE_API Status run(const Linear& call, const Context& context);
EPIFUSE_API Support query(const MultiLinear& call, const Context& context);
EPIFUSE_API Status run(const MultiLinear& call, const Context& context);
EPIFUSE_API Support query(const LinearBackward& call, const Context& context);
EPIFUSE_API Status run(const LinearBackward& call, const Context& context);

}  // namespace epifuse
