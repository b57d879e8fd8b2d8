// PyTorch's own operators, as the linear layers use them.
#pragma once

#include "torch/call.hpp"

namespace epifuse::binding::eager {

Tensor to(const Call& call, const Tensor& tensor, ScalarType type);

Tensor linear(const Call& call, const Tensor& x, const Tensor& weight, const MaybeTensor& bias);

// These four share their argument's memory, unknown to autograd. `rows` copies where it has to.
Tensor alias(const Tensor& tensor);
Tensor part(const Tensor& buffer, std::int64_t start, const Tensor& model);  // with the model's sizes and strides
Tensor transposed(const Tensor& matrix);
Tensor rows(const Call& call, const Tensor& tensor);

// out = a * b, or out += a * b, for matrices of one dtype.
void multiply(const Tensor& out, const Tensor& a, const Tensor& b);
void multiply_add(const Tensor& out, const Tensor& a, const Tensor& b);

// a * b as a new matrix. With `wide` it is float32, and on a GPU it is never rounded to 16 bits.
Tensor product(const Call& call, const Tensor& a, const Tensor& b, bool wide);

}  // namespace epifuse::binding::eager
