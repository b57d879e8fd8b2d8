#include "torch/form.hpp"
#include "torch/route.hpp"

namespace epifuse::binding {
namespace {

// elementwise_backward of the pre-activations, for the gradient grad_next * next_weight. All are matrices.
Tensors linear_backward(const Tensor& grad_next, const Tensor& next_weight, const Tensor& sum,
                        const MaybeTensor& gate_sum, std::int64_t code, double clamp, std::int64_t route_code,
                        std::int64_t wanted) {
  const Call call(sum);
  const Gpu gpu = gpu_of(call.context());
  const Form form(code, clamp);
  Operands operands(call, form, sum, gate_sum, 1);
  const View& x = operands.forward.x;
  const View left = call.view("grad_next", grad_next);
  const View right = call.view("next_weight", next_weight);
  require_floats({"x", x}, 2);
  require_shape({"next_weight", right}, x.dtype, {right.shape[0], x.shape[1]});
  require_shape({"grad_next", left}, x.dtype, {x.shape[0], right.shape[0]});

  Route route(route_code, gpu, false);
  for (const View& matrix : {x, form.gated ? operands.forward.value : x, left, right}) route.consider(matrix);
  route.consider(gemm::obstacle(form.epilogue));
  route.prefer([&] { return gemm::backward_pays({x.shape[0], right.shape[0], x.shape[1]}, gpu); },
               "cuBLAS is faster at this shape");
  const bool hopper = route.takes_hopper();

  EpilogueGradients grads;
  Tensors results = operands.allocate_gradients(wanted, grads);
  if (hopper) {
    call.run_with_workspace(LinearBackward{operands.forward, left, right, grads});
  } else {
    const Tensor grad = call.eager(x.dtype, count(x), [&] { return torch::stable::matmul(grad_next, next_weight); });
    call.run_with_workspace(ElementwiseBackward{operands.forward, call.view("grad", grad), grads});
  }
  return results;
}

template <class Library>
void implement(Library& library) {
  library.impl("linear_backward", TORCH_BOX(&linear_backward));
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
