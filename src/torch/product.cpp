#include "torch/product.hpp"

namespace epifuse::binding {
namespace {

View dense_rows(const View& view) { return dense(view.data, view.dtype, {rows_of(view), view.shape[view.rank - 1]}); }

}  // namespace

Projection projection_of(const Call& call, DType dtype, std::int64_t depth, const Tensor& weight,
                         const MaybeTensor& bias) {
  const Projection layer{call.view("weight", weight), call.view("bias", bias)};
  require_floats({"weight", layer.weight}, 2);
  require_shape({"weight", layer.weight}, dtype, {layer.weight.shape[0], depth});
  if (layer.bias) require_shape({"bias", layer.bias}, dtype, {layer.weight.shape[0]});
  return layer;
}

Input::Input(const Call& call, const Tensor& x)
    : late_bias(x.dim() != 2 && !x.is_contiguous()), call_(call), tensor_(x), whole_(call.view("x", x)) {
  require_floats({"x", whole_});
  matrix = dense_rows(whole_);
  // Where a reshape gives a view, eager multiplies that view, and its strides decide which kernel cuBLAS runs.
  View merged = matrix;
  merged.strides[1] = whole_.strides[whole_.rank - 1];
  std::int64_t rows = 1;
  for (int axis = whole_.rank - 2; axis >= 0; rows *= whole_.shape[axis--]) {
    if (whole_.shape[axis] == 1) continue;
    if (rows == 1) merged.strides[0] = whole_.strides[axis];
    scattered_ |= whole_.strides[axis] != rows * merged.strides[0];
  }
  if (scattered_) {
    matrix.data = nullptr;  // the copy will be aligned
  } else {
    matrix = merged;
  }
  // Eager also reads the strides of axes of size 1.
  for (int axis = 0; axis < whole_.rank - 1; ++axis) {
    const std::int64_t stride = whole_.strides[axis];
    is_batched |= axis < whole_.rank - 2 && stride != whole_.strides[axis + 1] * whole_.shape[axis + 1];
    has_odd_pitch_ |= rows == 1 && (stride < matrix.shape[1] || stride % 8 != 0);
  }
  is_batched |= late_bias;
}

void Input::weigh(Route& route, const Projection& layer) const {
  route.consider(matrix);
  route.consider(layer.weight);
  route.prefer(!layer.bias || (layer.bias.strides[0] == 1 && aligned(layer.bias.data, 16)),
               "cuBLAS sums in another order when a bias is strided or misaligned");
  route.prefer(!has_odd_pitch_, "cuBLAS chooses its kernel by the stride of x's one row");
  route.must_match({matrix, layer.weight, layer.bias && !late_bias, false});
}

void Input::gather() {
  if (!scattered_) return;
  tensor_ = call_.contiguous(tensor_);
  matrix.data = tensor_.data_ptr();
  scattered_ = false;
}

View Input::allocate(std::int64_t width, Tensors& results) const {
  return dense_rows(call_.view("out", results.emplace_back(call_.empty(whole_, width))));
}

}  // namespace epifuse::binding
