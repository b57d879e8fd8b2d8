#include "torch/eager.hpp"
#include "torch/linears.hpp"

namespace epifuse::binding {
namespace {

Tensor with_contiguous_channels(const Call& call, const Tensor& tensor) {
  return tensor.dim() == 3 && tensor.stride(2) != 1 ? call.contiguous(tensor) : tensor;
}

// [C, 1, k] as [C, k].
View taps_of(View weight) {
  require_floats({"weight", weight}, 3);
  require(weight.shape[1] == 1, "weight must have the shape [C, 1, k]");
  return {weight.data, weight.dtype, 2, {weight.shape[0], weight.shape[2]}, {weight.strides[0], weight.strides[2]}};
}

NormConv1d describe(const Call& call, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                    const MaybeTensor& norm_weight, const MaybeTensor& norm_bias, std::int64_t norm) {
  require(norm >= 0 && norm <= static_cast<int>(Norm::rms), "norm is unknown");
  const View input = call.view("x", x);
  require_floats({"x", input}, 3);
  return {.x = input,
          .parameters = {taps_of(call.view("weight", weight)), call.view("bias", bias),
                         call.view("norm_weight", norm_weight), call.view("norm_bias", norm_bias)},
          .norm = static_cast<Norm>(norm)};
}

}  // namespace

std::tuple<Tensor, Tensor> norm_conv1d(const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                                       const MaybeTensor& norm_weight, const MaybeTensor& norm_bias, std::int64_t norm,
                                       double eps, ScalarType dtype) {
  const Call call(x);
  const Tensor input = with_contiguous_channels(call, x);
  NormConv1d operation = describe(call, input, weight, bias, norm_weight, norm_bias, norm);
  const auto& shape = operation.x.shape;
  const bool norms = operation.norm != Norm::none;
  const Tensor out = call.empty(dtype_of("dtype", dtype), std::span(shape.data(), 3));
  const Tensor statistics = call.empty(DType::float32, std::array<std::int64_t, 3>{shape[0], shape[1], norms ? 2 : 0});
  operation.out = call.view("out", out);
  if (norms) operation.statistics = call.view("statistics", statistics);
  operation.eps = static_cast<float>(eps);
  call.run(operation);
  return {out, statistics};
}

Tensors norm_conv1d_backward(const Tensor& grad, const MaybeTensor& grad_residual, const Tensor& statistics,
                             const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                             const MaybeTensor& norm_weight, const MaybeTensor& norm_bias, std::int64_t norm,
                             std::int64_t wanted) {
  const Call call(x);
  const Tensor input = with_contiguous_channels(call, x);
  const Tensor grad_out = with_contiguous_channels(call, grad);
  const MaybeTensor residual =
      grad_residual ? MaybeTensor(with_contiguous_channels(call, *grad_residual)) : std::nullopt;
  NormConv1dBackward operation{.forward = describe(call, input, weight, bias, norm_weight, norm_bias, norm),
                               .grad_out = call.view("grad", grad_out),
                               .grad_residual = call.view("grad_residual", residual)};
  if (operation.forward.norm != Norm::none) operation.forward.statistics = call.view("statistics", statistics);

  Tensors results;
  const auto allocate = [&](int bit, const View& model) {
    if ((wanted >> bit & 1) == 0) return View{};
    require(static_cast<bool>(model), "a gradient is wanted for an operand that is not there");
    return call.view("a gradient", results.emplace_back(call.empty(model)));
  };
  const NormConv1dParameters& parameters = operation.forward.parameters;
  operation.grad_x = allocate(0, operation.forward.x);
  const View grad_weight = allocate(1, call.view("weight", weight));
  operation.grads = {grad_weight ? taps_of(grad_weight) : View{}, allocate(2, parameters.bias),
                     allocate(3, parameters.norm_weight), allocate(4, parameters.norm_bias)};
  call.run_with_workspace(operation);
  return results;
}

namespace {

template <class Library>
void implement(Library& library) {
  library.impl("norm_conv1d", boxed<norm_conv1d>);
  library.impl("norm_conv1d_backward", boxed<norm_conv1d_backward>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

Tensor depthwise(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  const Tensor result = std::get<0>(norm_conv1d(eager::transposed(x), weight, bias, {}, {}, 0, 0, x.scalar_type()));
  return Call(x).contiguous(eager::transposed(result));
}

// With no norm there are no statistics, and x stands in for them.
Tensors depthwise_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                           std::int64_t wanted) {
  Tensors results =
      norm_conv1d_backward(eager::transposed(grad), {}, x, eager::transposed(x), weight, bias, {}, {}, 0, wanted);
  if ((wanted & 1) != 0) results[0] = eager::transposed(results[0]);
  return results;
}

}  // namespace epifuse::binding
