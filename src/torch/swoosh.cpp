// k2's Swoosh. Its results are contiguous.
#include "kernels/swoosh/swoosh.hpp"

#include "torch/call.hpp"

namespace epifuse::binding {
namespace {

View flat(const Call& call, const char* name, const Tensor& contiguous) {
  const View view = call.view(name, contiguous);
  return dense(view.data, view.dtype, {count(view)});
}

// Appends a tensor of the shape of `model`.
View allocate(const Call& call, View model, DType dtype, Tensors& results) {
  model.dtype = dtype;
  return flat(call, "out", results.emplace_back(call.empty(model)));
}

// The result, then the derivative if asked for, then its one-byte codes if there is a seed.
Tensors k2_swoosh(const Tensor& x, const MaybeTensor& seed, bool right, double dropout, bool with_derivative) {
  const Call call(x);
  const Tensor input = call.contiguous(x);
  const View model = call.view("x", input);
  Tensors results;
  const K2Swoosh operation{.x = flat(call, "x", input),
                           .out = allocate(call, model, DType::float32, results),
                           .derivative = with_derivative ? allocate(call, model, DType::float32, results) : View{},
                           .codes = seed ? allocate(call, model, DType::uint8, results) : View{},
                           .seed = call.view("seed", seed),
                           .right = right,
                           .dropout = static_cast<float>(dropout)};
  raise_unless_ok(run(operation, call.context()));
  return results;
}

Tensor k2_swoosh_backward(const Tensor& grad, const Tensor& codes, double dropout, ScalarType dtype) {
  const Call call(grad);
  const Tensor grad_out = call.contiguous(grad);
  const Tensor saved = call.contiguous(codes);
  Tensors results;
  const K2SwooshBackward operation{flat(call, "grad", grad_out), flat(call, "codes", saved),
                                   allocate(call, call.view("grad", grad), dtype_of("dtype", dtype), results),
                                   static_cast<float>(dropout)};
  raise_unless_ok(run(operation, call.context()));
  return results.front();
}

template <class Library>
void implement(Library& library) {
  library.impl("k2_swoosh", boxed<k2_swoosh>);
  library.impl("k2_swoosh_backward", boxed<k2_swoosh_backward>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
