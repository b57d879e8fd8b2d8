// How an epilogue and its operands cross from Python.
//
// An operand comes as (first, second). Without a gate there is only `first`. With one, `first` is packed, or the two
// are the value and the gate.
#pragma once

#include "torch/call.hpp"

namespace epifuse::binding {

struct Halves {
  View x, value;
};

// The bits of `code` are laid out in python/epifuse/_ops/form.py.
struct Form {
  Epilogue epilogue;
  bool gated, gate_first;

  Form(std::int64_t code, double clamp)
      : epilogue{Activation{static_cast<int>(code & 0xff)}, Activation{static_cast<int>(code >> 8 & 0xff)},
                 static_cast<float>(clamp)},
        gated((code >> 16 & 1) != 0),
        gate_first((code >> 17 & 1) != 0) {
    require_epilogue(epilogue, gated);
  }

  [[nodiscard]] bool is_identity() const { return !gated && epilogue.activation == Activation{}; }

  [[nodiscard]] Halves split(const char* name, const View& first, const View& second, int axis, bool paired) const {
    require(paired ? gated : !second, "%s is a pair, which needs a gate and a pair for every operand", name);
    if (paired) return {second, first};
    if (!gated || !first) return {first, {}};
    const std::int64_t width = first.shape[axis];
    require(width % 2 == 0, "%s has a packed width of %lld, but it must be even", name, static_cast<long long>(width));
    const View low = slice(first, axis, 0, width / 2);
    const View high = slice(first, axis, width / 2, width / 2);
    return gate_first ? Halves{low, high} : Halves{high, low};
  }
};

// An MLP's parameters travel in one list: each layer's weight, gate weight, bias and gate bias.
inline constexpr std::size_t kTensorsPerLayer = 4;

// One for each layer of an MLP with this many parameters.
std::vector<Form> forms_of(const std::vector<std::int64_t>& codes, const std::vector<double>& clamps,
                           std::size_t parameters);

// What a backward operator is asked for. It returns those, in this order. kWideBiases makes theirs float32.
enum Wanted : std::uint8_t { kFirst = 1, kSecond = 2, kFirstBias = 4, kSecondBias = 8, kResult = 16, kWideBiases = 32 };

// An epilogue's operands as tensors, and the allocations that follow from them.
class Operands {
 public:
  Operands(const Call& call, const Form& form, const Tensor& first, const MaybeTensor& second, std::int64_t dim);

  void add_biases(const MaybeTensor& first, const MaybeTensor& second);
  Tensor allocate_result();
  // With `spends`, the operands' gradients take their place.
  Tensors allocate_gradients(std::int64_t wanted, EpilogueGradients& grads, bool spends = false);

  Elementwise forward;

 private:
  const Call& call_;
  const Form& form_;
  const Tensor& first_;
  const MaybeTensor& second_;
  std::int64_t width_;
};

// A plain layer's bias gradient, from the matrix of its result's.
Tensor column_sums(const Call& call, const Tensor& grad, bool wide);

}  // namespace epifuse::binding
