// One linear layer going forward. It takes our GEMM, or PyTorch's GEMM and then our elementwise kernel.
#pragma once

#include "torch/form.hpp"
#include "torch/product.hpp"

namespace epifuse::binding {

// A layer whose tensors fit an input of this dtype and width.
struct Layer {
  Layer(const Call& call, DType dtype, std::int64_t depth, std::span<const MaybeTensor> tensors, const Form& layer_form)
      : weight(weight_of(tensors[0])),
        gate_weight(tensors[1]),
        bias(tensors[2]),
        gate_bias(tensors[3]),
        form(layer_form),
        first(projection_of(call, dtype, depth, weight, bias)),
        second(gate_weight ? projection_of(call, dtype, depth, *gate_weight, gate_bias)
                           : Projection{.bias = call.view("bias", gate_bias)}),
        weights(split(first.weight, second.weight, 0)),
        biases(form.split("bias", first.bias, second.bias, 0, gate_weight.has_value())) {
    if (gate_weight) require_like({"weight's gate", second.weight}, first.weight);
  }

  [[nodiscard]] Halves split(const View& one, const View& other, int axis) const {
    return form.split("weight", one, other, axis, gate_weight.has_value());
  }
  [[nodiscard]] std::int64_t width() const { return weights.x.shape[0]; }

  const Tensor& weight;
  const MaybeTensor &gate_weight, &bias, &gate_bias;
  Form form;
  Projection first, second;
  Halves weights, biases;
};

// What an MLP asks of one layer.
struct Request {
  std::int64_t route;
  bool saves;         // one pre-activation for each weight
  bool follows_ours;  // the launch before is of our GEMM or our casts
  View out;           // a slice of a contiguous tensor's last axis, if the result is not to be a new tensor
};

struct Results {
  Tensors tensors;  // the result, unless it had a place; then what is saved
  bool took_ours = false;
};

// Takes x from its caller once the products have read it, so that its memory can hold the result.
Results run_layer(const Call& call, Tensor& x, const Layer& layer, const Request& request);

}  // namespace epifuse::binding
