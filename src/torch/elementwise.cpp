#include "torch/form.hpp"

namespace epifuse::binding {
namespace {

Tensor elementwise(const Tensor& x, const MaybeTensor& gate, const MaybeTensor& bias, const MaybeTensor& gate_bias,
                   std::int64_t dim, std::int64_t code, double clamp) {
  const Call call(x);
  const Form form(code, clamp);
  Operands operands(call, form, x, gate, dim);
  operands.add_biases(bias, gate_bias);
  Tensor result = operands.allocate_result();
  call.run(operands.forward);
  return result;
}

void elementwise_out(const Tensor& x, const MaybeTensor& gate, const MaybeTensor& bias, const MaybeTensor& gate_bias,
                     std::int64_t dim, std::int64_t code, double clamp, const Tensor& out) {
  const Call call(x);
  const Form form(code, clamp);
  Operands operands(call, form, x, gate, dim);
  operands.add_biases(bias, gate_bias);
  operands.forward.out = call.view("out", out);
  call.run(operands.forward);
}

Tensors elementwise_backward(const Tensor& grad, const Tensor& x, const MaybeTensor& gate, const MaybeTensor& bias,
                             const MaybeTensor& gate_bias, std::int64_t dim, std::int64_t code, double clamp,
                             std::int64_t wanted) {
  require(wanted >= 0 && wanted < kResult, "wanted is unknown");
  const Call call(x);
  const Form form(code, clamp);
  Operands operands(call, form, x, gate, dim);
  operands.add_biases(bias, gate_bias);
  EpilogueGradients grads;
  Tensors results = operands.allocate_gradients(wanted, grads);
  call.run_with_workspace(ElementwiseBackward{operands.forward, call.view("grad", grad), grads});
  return results;
}

template <class Library>
void implement(Library& library) {
  library.impl("elementwise", boxed<elementwise>);
  library.impl("elementwise_out", boxed<elementwise_out>);
  library.impl("elementwise_backward", boxed<elementwise_backward>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
