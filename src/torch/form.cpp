#include "torch/form.hpp"

#include "torch/eager.hpp"

namespace epifuse::binding {

std::vector<Form> forms_of(const std::vector<std::int64_t>& codes, const std::vector<double>& clamps,
                           std::size_t parameters) {
  require(!codes.empty() && clamps.size() == codes.size() && parameters == kTensorsPerLayer * codes.size(),
          "each layer needs a form, a clamp and four parameters");
  std::vector<Form> forms;
  forms.reserve(codes.size());
  for (std::size_t i = 0; i < codes.size(); ++i) forms.emplace_back(codes[i], clamps[i]);
  return forms;
}

Operands::Operands(const Call& call, const Form& form, const Tensor& first, const MaybeTensor& second, std::int64_t dim)
    : call_(call), form_(form), first_(first), second_(second) {
  const View x = call.view("x", first);
  require_floats({"x", x});
  require(dim >= -x.rank && dim < x.rank, "dim is %lld, but x has rank %d", static_cast<long long>(dim), x.rank);
  const auto axis = static_cast<int>(dim < 0 ? dim + x.rank : dim);
  const View gate = call.view("x's gate", second);
  if (gate) require_like({"x's gate", gate}, x);
  const Halves halves = form.split("x", x, gate, axis, second.has_value());
  forward = {.x = halves.x, .value = halves.value, .axis = axis, .epilogue = form.epilogue};
  width_ = x.shape[axis];
}

void Operands::add_biases(const MaybeTensor& first, const MaybeTensor& second) {
  const View views[] = {call_.view("bias", first), call_.view("bias", second)};
  for (const View& bias : views) {
    if (bias) require_shape({"bias", bias}, forward.x.dtype, {width_});
  }
  const Halves halves = form_.split("bias", views[0], views[1], 0, second_.has_value());
  forward.bias = halves.x;
  forward.value_bias = halves.value;
}

Tensor Operands::allocate_result() {
  Tensor result = call_.empty_like(first_, forward.value ? forward.value : forward.x);
  forward.out = call_.view("out", result);
  return result;
}

Tensors Operands::allocate_gradients(std::int64_t wanted, EpilogueGradients& grads, bool spends) {
  require(second_ || (wanted & (kSecond | kSecondBias)) == 0, "the gradient of a second operand needs one");
  Tensors results;
  const auto keep = [&](Wanted which, auto allocate) {
    return (wanted & which) != 0 ? call_.view("a gradient", results.emplace_back(allocate())) : View{};
  };
  const auto like = [&](const Tensor& operand) {
    return spends ? eager::alias(operand) : call_.empty_like(operand, call_.view("x", operand));
  };
  const auto bias = [&] {
    return call_.empty((wanted & kWideBiases) != 0 ? DType::float32 : forward.x.dtype, std::span(&width_, 1));
  };
  const View first = keep(kFirst, [&] { return like(first_); });
  const View second = keep(kSecond, [&] { return like(second_.value()); });
  const View first_bias = keep(kFirstBias, bias);
  const View second_bias = keep(kSecondBias, bias);
  keep(kResult, [&] { return allocate_result(); });
  const Halves operands = form_.split("x", first, second, forward.axis, second_.has_value());
  const Halves biases = form_.split("bias", first_bias, second_bias, 0, second_.has_value());
  grads = {operands.x, operands.value, biases.x, biases.value};
  return results;
}

Tensor column_sums(const Call& call, const Tensor& grad, bool wide) {
  const Form identity(0, Epilogue{}.clamp);
  const MaybeTensor no_gate;
  Operands operands(call, identity, grad, no_gate, 1);
  EpilogueGradients gradients;
  const Tensors results = operands.allocate_gradients(kFirstBias | (wide ? kWideBiases : 0), gradients);
  call.run_with_workspace(ElementwiseBackward{operands.forward, call.view("grad", grad), gradients});
  return results.front();
}

}  // namespace epifuse::binding
