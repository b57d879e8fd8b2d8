// The operators that programs call. Through the dispatcher, each call would stop in Python to refuse a gradient.
#pragma once

#include "torch/call.hpp"

namespace epifuse::binding {

// It takes x from its caller after the first layer, as eager's layers would free it.
Tensor mlp_taking(Tensor& x, const std::vector<MaybeTensor>& parameters, const std::vector<std::int64_t>& codes,
                  const std::vector<double>& clamps, std::int64_t route);

Tensor mlp_between(const Tensors& before, const Tensors& after, Tensor x, const std::vector<MaybeTensor>& parameters,
                   const std::vector<std::int64_t>& codes, const std::vector<double>& clamps, std::int64_t route);

Tensors multi_linear(const Tensor& x, const Tensors& weights, const std::vector<MaybeTensor>& biases,
                     std::int64_t route_code);

// The result, and then the sums that `mlp_backward` takes as `saved`.
Tensors mlp_saving(Tensor x, const std::vector<MaybeTensor>& parameters, const std::vector<std::int64_t>& codes,
                   const std::vector<double>& clamps, std::int64_t route);

// `needed` has a flag for x, then one for each parameter, and the results are those gradients. With `wide`, the
// parameters' are float32. With `spends`, each of `saved` is overwritten by its gradient, and gives up its memory.
Tensors mlp_backward(const Tensor& grad, const Tensors& saved, const Tensor& x,
                     const std::vector<MaybeTensor>& parameters, const std::vector<std::int64_t>& codes,
                     const std::vector<double>& clamps, std::int64_t route, const std::vector<std::int64_t>& needed,
                     bool wide, bool spends);

// `needed` has a flag for x, then for each weight and each bias. If no weight's is needed, only the shape of x is read.
Tensors multi_linear_backward(const Tensors& grads, const Tensor& x, const Tensors& weights,
                              const std::vector<std::int64_t>& needed, bool wide);

// The result, and the statistics that backward needs. Without a norm they have no columns.
std::tuple<Tensor, Tensor> norm_conv1d(const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                                       const MaybeTensor& norm_weight, const MaybeTensor& norm_bias, std::int64_t norm,
                                       double eps, ScalarType dtype);

// Bits 0 to 4 of `wanted` ask for the gradients of x, weight, bias, norm_weight and norm_bias.
Tensors norm_conv1d_backward(const Tensor& grad, const MaybeTensor& grad_residual, const Tensor& statistics,
                             const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                             const MaybeTensor& norm_weight, const MaybeTensor& norm_bias, std::int64_t norm,
                             std::int64_t wanted);

// Of [B, C, T], with a contiguous result.
Tensor depthwise(const Tensor& x, const Tensor& weight, const MaybeTensor& bias);
// Bits 0 to 2 of `wanted` ask for the gradients of those three. That of x has its channels last.
Tensors depthwise_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                           std::int64_t wanted);

}  // namespace epifuse::binding
