// Bias, activation and gate in one pass, on a GPU or the CPU, for any strides.
#pragma once

#include "epifuse/context.hpp"
#include "epifuse/epilogue.hpp"
#include "epifuse/view.hpp"

namespace epifuse {

// out = epilogue(x + bias, value + value_bias). With a `value`, `x` is the gate. Biases are vectors along `axis`.
struct Elementwise {
  View x{}, value{};
  View bias{}, value_bias{};
  View out{};
  int axis = 0;
  Epilogue epilogue{};
};

// Where the gradients of an epilogue's operands go. Each may be left out. `x` and `value` may be those very operands.
struct EpilogueGradients {
  View x{}, value{};
  View bias{}, value_bias{};
};

// The gradients of `forward`, given that of its result. If `forward.out` is set, the result is written again.
struct ElementwiseBackward {
  Elementwise forward{};
  View grad_out{};
  EpilogueGradients grads{};
};

EPIFUSE_API Support query(const Elementwise& call, const Context& context);
EPIFUSE_API Status run(const Elementwise& call, const Context& context);
EPIFUSE_API Support query(const ElementwiseBackward& call, const Context& context);
EPIFUSE_API Status run(const ElementwiseBackward& call, const Context& context);

}  // namespace epifuse
