// The linear operators. Each takes the hopper route, or PyTorch's GEMM and then our elementwise kernel.
#include "torch/form.hpp"
#include "torch/route.hpp"

namespace epifuse::binding {
namespace {

// A tensor's rows, if it were contiguous or a matrix.
View as_matrix(const View& view) {
  if (view.rank == 2 || !view) return view;
  std::int64_t rows = 1;
  for (int axis = 0; axis < view.rank - 1; ++axis) rows *= view.shape[axis];
  return dense(view.data, view.dtype, {rows, view.shape[view.rank - 1]});
}

// The input of a product. Unless it is a matrix or contiguous, eager copies it and adds the bias after rounding.
class Input {
 public:
  Input(const Call& call, const Tensor& x) : call_(call), tensor_(x), whole_(call.view("x", x)) {
    require_floats({"x", whole_});
    late_bias = whole_.rank != 2 && !x.is_contiguous();
    matrix = as_matrix(whole_);
    if (late_bias) matrix.data = nullptr;  // the copy will be aligned
  }

  [[nodiscard]] Projection layer(const Tensor& weight, const MaybeTensor& bias) const {
    const Projection layer{call_.view("weight", weight), call_.view("bias", bias)};
    require_floats({"weight", layer.weight}, 2);
    require_shape({"weight", layer.weight}, whole_.dtype, {layer.weight.shape[0], matrix.shape[1]});
    if (layer.bias) require_shape({"bias", layer.bias}, whole_.dtype, {layer.weight.shape[0]});
    return layer;
  }

  void weigh(Route& route, const Projection& layer) const {
    route.consider(layer.weight);
    route.prefer([&] { return !layer.bias || (layer.bias.strides[0] == 1 && aligned(layer.bias.data, 16)); }, "cuBLAS sums in another order when a bias is strided or misaligned");
    route.prefer([&] { return gemm::matches_cublas(matrix.shape[0], matrix.shape[1], layer.weight.shape[0]); },
                 "cuBLAS may sum in another order at this shape");
  }

  void make_contiguous() {
    if (!late_bias) return;
    tensor_ = call_.contiguous(tensor_);
    matrix.data = tensor_.data_ptr();
  }

  // Appends a result of this width, and returns its rows.
  View allocate(std::int64_t width, Tensors& results) const {
    return as_matrix(call_.view("out", results.emplace_back(call_.empty(whole_, width))));
  }

  View matrix;
  bool late_bias;

 private:
  const Call& call_;
  Tensor tensor_;
  View whole_;
};

// The result, then with `saves` one pre-activation for each weight.
Tensors run_linear(const Tensor& x, const Tensor& weight, const MaybeTensor& gate_weight, const MaybeTensor& bias,
                   const MaybeTensor& gate_bias, const Form& form, std::int64_t route_code, bool saves) {
  const Call call(x);
  const Gpu gpu = gpu_of(call.context());
  Input input(call, x);
  const bool paired = gate_weight.has_value();
  const Projection first = input.layer(weight, bias);
  const Projection second = paired ? input.layer(*gate_weight, gate_bias) : Projection{.bias = call.view("bias", gate_bias)};
  if (paired) require_like({"weight's gate", second.weight}, first.weight);
  const Halves weights = form.split("weight", first.weight, second.weight, 0, paired);
  const Halves biases = form.split("bias", first.bias, second.bias, 0, paired);
  const gemm::Shape shape{input.matrix.shape[0], input.matrix.shape[1], weights.x.shape[0], form.gated ? 2 : 1};

  Route route(route_code, gpu);
  route.consider(input.matrix);
  route.consider(dense(nullptr, input.matrix.dtype, {shape.m, shape.n}));
  route.consider(gemm::obstacle(form.epilogue));
  input.weigh(route, first);
  if (paired) input.weigh(route, second);
  route.prefer([&] { return gemm::forward_pays(shape, gpu); }, "cuBLAS is faster at this shape");

  Tensors results;
  if (route.takes_hopper()) {
    input.make_contiguous();
    const View out = input.allocate(shape.n, results);
    const View saved = saves ? input.allocate(first.weight.shape[0], results) : View{};
    const Halves sums = form.split("weight", saved, saves && paired ? input.allocate(shape.n, results) : View{}, 1, paired);
    const Linear product{input.matrix, {weights.x, biases.x, sums.x}, {weights.value, biases.value, sums.value}, out, form.epilogue, input.late_bias};
    raise_unless_ok(gemm::run(product, call.context(), route.tiling()));
    return results;
  }

  const Tensor sum = call.linear(x, weight, bias);
  const MaybeTensor gate_sum = paired ? MaybeTensor(call.linear(x, *gate_weight, gate_bias)) : std::nullopt;
  Operands operands(call, form, sum, gate_sum, -1);
  results.push_back(operands.allocate_result());
  call.run(operands.forward);
  if (saves) results.push_back(sum);
  if (saves && gate_sum) results.push_back(*gate_sum);
  return results;
}

Tensor linear(const Tensor& x, const Tensor& weight, const MaybeTensor& gate_weight, const MaybeTensor& bias,
              const MaybeTensor& gate_bias, std::int64_t code, double clamp, std::int64_t route) {
  return run_linear(x, weight, gate_weight, bias, gate_bias, Form(code, clamp), route, false).front();
}

Tensors linear_saving(const Tensor& x, const Tensor& weight, const MaybeTensor& gate_weight, const MaybeTensor& bias,
                      const MaybeTensor& gate_bias, std::int64_t code, double clamp, std::int64_t route) {
  return run_linear(x, weight, gate_weight, bias, gate_bias, Form(code, clamp), route, true);
}

// elementwise_backward of the pre-activations, for the gradient grad_next * next_weight. All are matrices.
Tensors linear_backward(const Tensor& grad_next, const Tensor& next_weight, const Tensor& sum, const MaybeTensor& gate_sum,
                        std::int64_t code, double clamp, std::int64_t route_code, std::int64_t wanted) {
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

  Route route(route_code, gpu);
  for (const View& matrix : {x, form.gated ? operands.forward.value : x, left, right}) route.consider(matrix);
  route.consider(gemm::obstacle(form.epilogue));
  route.prefer([&] { return gemm::backward_pays({x.shape[0], right.shape[0], x.shape[1]}, gpu); }, "cuBLAS is faster at this shape");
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

Tensors multi_linear(const Tensor& x, const Tensors& weights, const std::vector<MaybeTensor>& biases, std::int64_t route_code) {
  const Call call(x);
  const Gpu gpu = gpu_of(call.context());
  require(!weights.empty() && biases.size() == weights.size(), "there are %zu weights and %zu biases, but they must be as many, and not 0", weights.size(), biases.size());
  Input input(call, x);
  const std::int64_t m = input.matrix.shape[0];
  Route route(route_code, gpu);
  route.consider(input.matrix);
  std::vector<Projection> layers;
  std::int64_t width = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Projection& layer = layers.emplace_back(input.layer(weights[i], biases[i]));
    route.consider(dense(nullptr, input.matrix.dtype, {m, layer.weight.shape[0]}));
    input.weigh(route, layer);
    width += layer.weight.shape[0];
  }
  const auto count = static_cast<int>(layers.size());
  route.prefer([&] { return gemm::merging_pays({m, input.matrix.shape[1], ceil_div(width, count), count}, gpu); }, "cuBLAS is faster at this shape");

  Tensors results;
  if (route.takes_hopper()) {
    input.make_contiguous();
    for (Projection& layer : layers) layer.out = input.allocate(layer.weight.shape[0], results);
    raise_unless_ok(gemm::run(MultiLinear{input.matrix, layers, input.late_bias}, call.context(), route.tiling()));
  } else {
    for (std::size_t i = 0; i < weights.size(); ++i) results.push_back(call.linear(x, weights[i], biases[i]));
  }
  return results;
}

template <class Library>
void implement(Library& library) {
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("linear_saving", TORCH_BOX(&linear_saving));
  library.impl("linear_backward", TORCH_BOX(&linear_backward));
  library.impl("multi_linear", TORCH_BOX(&multi_linear));
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
