// PyTorch's own operators, as ours use them.
#pragma once

#include "torch/call.hpp"

namespace epifuse::binding::eager {

using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Calls an operator. If it has several results, they are a tuple of one type.
template <class Result = Tensor, class... Arguments>
Result dispatch(const char* name, const char* overload, const Arguments&... arguments) {
  namespace boxed = torch::stable::detail;
  std::array stack = {boxed::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack.data(), TORCH_ABI_VERSION));
  if constexpr (requires { std::tuple_size<Result>::value; }) {
    static_assert(std::tuple_size_v<Result> <= sizeof...(arguments));
    return [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
      return Result{boxed::to<std::tuple_element_t<kAt, Result>>(stack[kAt])...};
    }(std::make_index_sequence<std::tuple_size_v<Result>>());
  } else {
    return boxed::to<Result>(stack[0]);
  }
}

// Calls one of our operators in Python, which raise nothing.
template <class Result, class... Arguments>
Result call_python(const char* name, const Arguments&... arguments) {
  try {
    return dispatch<Result>(name, "", arguments...);
  } catch (const std::runtime_error&) {
    throw Interrupted{};
  }
}

Tensor to(const Call& call, const Tensor& tensor, ScalarType type);

Tensor linear(const Call& call, const Tensor& x, const Tensor& weight, const MaybeTensor& bias);

Tensor add(const Call& call, const Tensor& a, const Tensor& b);

// These six share their argument's memory, unknown to autograd. `rows` copies where it has to.
Tensor restrided(const Tensor& tensor, Sizes shape, Sizes strides, std::int64_t start);
Tensor alias(const Tensor& tensor);
Tensor wanting_gradient(const Tensor& tensor);  // for an operator that chooses its kernel by that
Tensor part(const Tensor& buffer, std::int64_t start, const Tensor& model);  // with the model's sizes and strides
Tensor transposed(const Tensor& matrices);
Tensor rows(const Call& call, const Tensor& tensor);

// out = a * b, or out += a * b, for matrices of one dtype.
void multiply(const Tensor& out, const Tensor& a, const Tensor& b);
void multiply_add(const Tensor& out, const Tensor& a, const Tensor& b);

// a * b as a new matrix. With `wide` it is float32, and on a GPU it is never rounded to 16 bits.
Tensor product(const Call& call, const Tensor& a, const Tensor& b, bool wide);

}  // namespace epifuse::binding::eager
