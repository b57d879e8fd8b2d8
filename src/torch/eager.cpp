#include "torch/eager.hpp"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

namespace epifuse::binding::eager {
namespace {

using Pair = std::array<std::int64_t, 2>;

Tensor as_matrix(const Tensor& tensor, Pair shape, Pair strides) { return restrided(tensor, shape, strides, 0); }

}  // namespace

Tensor to(const Call& call, const Tensor& tensor, ScalarType type) {
  return call.allocating(dtype_of("dtype", type), tensor.numel(), [&] { return torch::stable::to(tensor, type); });
}

Tensor linear(const Call& call, const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  const std::int64_t height = x.numel() / std::max<std::int64_t>(weight.size(1), 1);
  return call.allocating(dtype_of("x", x.scalar_type()), height * weight.size(0),
                         [&] { return dispatch("aten::linear", "", x, weight, bias); });
}

// The stable ABI can only subtract.
Tensor add(const Call& call, const Tensor& a, const Tensor& b) {
  return call.allocating(DType::uint8, a.numel() * static_cast<std::int64_t>(a.element_size()),
                         [&] { return torch::stable::subtract(a, b, -1); });
}

Tensor restrided(const Tensor& tensor, Sizes shape, Sizes strides, std::int64_t start) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor.get(), std::ssize(shape), shape.data(), strides.data(), start, &handle));
  return Tensor(handle);
}

Tensor alias(const Tensor& tensor) { return part(tensor, 0, tensor); }

Tensor wanting_gradient(const Tensor& tensor) { return dispatch("aten::requires_grad_", "", alias(tensor), true); }

Tensor part(const Tensor& buffer, std::int64_t start, const Tensor& model) {
  return restrided(buffer, model.sizes(), model.strides(), start);
}

Tensor transposed(const Tensor& matrices) {
  std::vector<std::int64_t> shape(matrices.sizes().begin(), matrices.sizes().end());
  std::vector<std::int64_t> strides(matrices.strides().begin(), matrices.strides().end());
  for (auto* each : {&shape, &strides}) std::swap(each->back(), each->at(each->size() - 2));
  return restrided(matrices, shape, strides, 0);
}

Tensor rows(const Call& call, const Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  const View whole = call.view("x", tensor);
  const std::int64_t width = whole.shape[whole.rank - 1];
  return as_matrix(call.contiguous(tensor), {rows_of(whole), width}, {std::max<std::int64_t>(width, 1), 1});
}

void multiply(const Tensor& out, const Tensor& a, const Tensor& b) {
  auto* kernel = aoti_torch_cpu_mm_out;
  if (out.is_cuda()) {
    static const auto on_gpu = cuda_shim<decltype(aoti_torch_cpu_mm_out)>("aoti_torch_cuda_mm_out");
    kernel = on_gpu;
  }
  TORCH_ERROR_CODE_CHECK(kernel(out.get(), a.get(), b.get()));
}

void multiply_add(const Tensor& out, const Tensor& a, const Tensor& b) {
  auto* kernel = aoti_torch_cpu_addmm_out;
  if (out.is_cuda()) {
    static const auto on_gpu = cuda_shim<decltype(aoti_torch_cpu_addmm_out)>("aoti_torch_cuda_addmm_out");
    kernel = on_gpu;
  }
  TORCH_ERROR_CODE_CHECK(kernel(out.get(), out.get(), a.get(), b.get(), 1, 1));
}

Tensor product(const Call& call, const Tensor& a, const Tensor& b, bool wide) {
  const Pair shape{a.size(0), b.size(1)};
  if (wide && a.is_cuda()) {
    return call.allocating(DType::float32, shape[0] * shape[1],
                           [&] { return dispatch("aten::mm", "dtype", a, b, ScalarType::Float); });
  }
  const Tensor out = call.empty(dtype_of("a gradient", a.scalar_type()), shape);
  multiply(out, a, b);
  return wide ? to(call, out, ScalarType::Float) : out;
}

}  // namespace epifuse::binding::eager
