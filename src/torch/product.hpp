// The operands of a matrix product, seen as eager's F.linear sees them.
#pragma once

#include "torch/call.hpp"
#include "torch/route.hpp"

namespace epifuse::binding {

inline const Tensor& weight_of(const MaybeTensor& weight) {
  if (!weight) refuse(Code::invalid_argument, "weight is None, but must be a tensor");
  return *weight;
}

// Checks a layer's weight and bias against the dtype and width of its input.
Projection projection_of(const Call& call, DType dtype, std::int64_t depth, const Tensor& weight,
                         const MaybeTensor& bias);

class Input {
 public:
  Input(const Call& call, const Tensor& x);

  // Gives the route what speaks against our GEMM for this layer.
  void weigh(Route& route, const Projection& layer) const;

  // Makes `matrix` real, if x's leading axes cannot be merged in place.
  void gather();

  // Appends a result of this width, and returns its rows.
  View allocate(std::int64_t width, Tensors& results) const;

  View matrix;
  bool late_bias;           // unless x is a matrix or contiguous, eager rounds the product before it adds the bias
  bool is_batched = false;  // eager takes it as one matrix only if the weight needs a gradient

 private:
  const Call& call_;
  Tensor tensor_;
  View whole_;
  bool scattered_ = false, has_odd_pitch_ = false;
};

}  // namespace epifuse::binding
