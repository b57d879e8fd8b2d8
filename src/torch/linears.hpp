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

// Of [B, C, T], with a contiguous result.
Tensor depthwise(const Tensor& x, const Tensor& weight, const MaybeTensor& bias);

}  // namespace epifuse::binding
