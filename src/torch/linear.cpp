// Linear layers going forward. Each takes the hopper route, or PyTorch's GEMM and then our elementwise kernel.
#include "copy/copy.hpp"
#include "torch/form.hpp"
#include "torch/product.hpp"

namespace epifuse::binding {
namespace {

constexpr std::size_t kTensorsPerLayer = 4;

// A layer whose tensors fit an input of this dtype and width.
struct Layer {
  Layer(const Call& call, DType dtype, std::int64_t depth, std::span<const MaybeTensor> tensors, const Form& layer_form)
      : weight(present(tensors[0])),
        gate_weight(tensors[1]),
        bias(tensors[2]),
        gate_bias(tensors[3]),
        form(layer_form),
        first(projection_of(call, dtype, depth, weight, bias)),
        second(gate_weight ? projection_of(call, dtype, depth, *gate_weight, gate_bias)
                           : Projection{.bias = call.view("bias", gate_bias)}),
        weights(split(first.weight, second.weight, 0)),
        biases(form.split("bias", first.bias, second.bias, 0, gate_weight.has_value())) {
    if (gate_weight) require_like({"weight's gate", second.weight}, first.weight);
  }

  [[nodiscard]] Halves split(const View& one, const View& other, int axis) const {
    return form.split("weight", one, other, axis, gate_weight.has_value());
  }
  [[nodiscard]] std::int64_t width() const { return weights.x.shape[0]; }

  static const Tensor& present(const MaybeTensor& weight) {
    if (!weight) refuse(Code::invalid_argument, "weight is None, but must be a tensor");
    return *weight;
  }

  const Tensor& weight;
  const MaybeTensor &gate_weight, &bias, &gate_bias;
  Form form;
  Projection first, second;
  Halves weights, biases;
};

Tensors run_on_hopper(const Call& call, Input& input, const Layer& layer, int tiling, bool saves) {
  Tensors results;
  input.gather();
  const View out = input.allocate(layer.width(), results);
  const View saved = saves ? input.allocate(layer.first.weight.shape[0], results) : View{};
  const Halves sums =
      layer.split(saved, saves && layer.gate_weight ? input.allocate(layer.width(), results) : View{}, 1);
  const Linear product{input.matrix,
                       {layer.weights.x, layer.biases.x, sums.x},
                       {layer.weights.value, layer.biases.value, sums.value},
                       out,
                       layer.form.epilogue,
                       input.late_bias};
  raise_unless_ok(gemm::run(product, call.context(), tiling));
  return results;
}

// The result, then with `saves` one pre-activation for each weight.
Tensors run_layer(const Call& call, const Tensor& x, const Layer& layer, std::int64_t route_code, bool saves) {
  const Form& form = layer.form;
  const bool has_epilogue = form.gated || form.epilogue.activation != Activation{} || saves;
  if (!has_epilogue && !Route::forces_hopper(route_code)) return {call.linear(x, layer.weight, layer.bias)};

  const Gpu gpu = gpu_of(call.context());
  Input input(call, x);
  const gemm::Shape shape{input.matrix.shape[0], input.matrix.shape[1], layer.width(),
                          form.gated ? gemm::Mode::gated : gemm::Mode::plain};
  Route route(route_code, gpu, input.late_bias);
  input.weigh(route, layer.first);
  if (layer.gate_weight) input.weigh(route, layer.second);
  route.consider(dense(nullptr, input.matrix.dtype, {shape.m, shape.n}));
  route.consider(gemm::obstacle(form.epilogue));
  route.prefer([&] { return gemm::forward_pays(shape, gpu); }, "cuBLAS is faster at this shape");
  if (route.takes_hopper()) return run_on_hopper(call, input, layer, route.tiling(), saves);

  const Tensor sum = call.linear(x, layer.weight, layer.bias);
  const MaybeTensor gate_sum =
      layer.gate_weight ? MaybeTensor(call.linear(x, *layer.gate_weight, layer.gate_bias)) : std::nullopt;
  Operands operands(call, form, sum, gate_sum, -1);
  Tensors results{operands.allocate_result()};
  call.run(operands.forward);
  if (saves) results.push_back(sum);
  if (saves && gate_sum) results.push_back(*gate_sum);
  return results;
}

// Autocast. Float32 tensors get their new memory now, and their values from `casts`.
Tensor cast(const Call& call, const Tensor& tensor, ScalarType type, cuda::Casts& casts) {
  const View from = call.view("a tensor", tensor);
  if (tensor.scalar_type() == type || !computes_in(from.dtype)) return tensor;
  View model = from;
  model.dtype = dtype_of("dtype", type);
  const bool is_simple = tensor.is_cuda() && from.dtype == DType::float32 && size_of(model.dtype) == 2 &&
                         tensor.is_contiguous() && aligned(from.data, 16) && count(from) % 4 == 0;
  if (!is_simple || casts.size == cuda::Casts::kMost) {
    return call.eager(model.dtype, count(from), [&] { return torch::stable::to(tensor, type); });
  }
  Tensor result = call.empty(model);
  casts.jobs[casts.size++] = {static_cast<const float*>(from.data), result.data_ptr(), count(from)};
  return result;
}

// A whole chain in one call, since at small sizes the host is the limit. Each layer has a weight, gate weight, bias and
// gate bias in `parameters`. With a `dtype`, all operands are cast to it.
Tensor mlp(Tensor x, std::vector<MaybeTensor> parameters, const std::vector<std::int64_t>& forms,
           const std::vector<double>& clamps, std::int64_t route, std::optional<ScalarType> dtype) {
  const Call call(x);
  require(!forms.empty() && clamps.size() == forms.size() && parameters.size() == kTensorsPerLayer * forms.size(),
          "each layer needs a form, a clamp and four parameters");
  cuda::Casts casts;
  Tensors originals;  // kept until the casts are queued
  if (dtype) {
    x = cast(call, originals.emplace_back(x), *dtype, casts);
    for (MaybeTensor& parameter : parameters) {
      if (parameter) parameter = cast(call, originals.emplace_back(*parameter), *dtype, casts);
    }
  }
  const View input = call.view("x", x);
  require_floats({"x", input});
  std::vector<Layer> layers;
  layers.reserve(forms.size());
  for (std::size_t i = 0; i < forms.size(); ++i) {
    const std::int64_t depth = i == 0 ? input.shape[input.rank - 1] : layers.back().width();
    layers.emplace_back(call, input.dtype, depth, std::span(parameters).subspan(kTensorsPerLayer * i),
                        Form(forms[i], clamps[i]));
  }
  if constexpr (kHasCuda) cuda::cast(casts, input.dtype, call.context());
  for (const Layer& layer : layers) x = run_layer(call, x, layer, route, false).front();
  return x;
}

// Autocast's casts for a chain that trains. None of the tensors has that dtype already.
Tensors cast_all(const Tensors& tensors, ScalarType dtype) {
  require(!tensors.empty(), "tensors is empty");
  const Call call(tensors.front());
  cuda::Casts casts;
  Tensors results;
  for (const Tensor& tensor : tensors) {
    require(tensor.scalar_type() == ScalarType::Float && dtype != ScalarType::Float,
            "only float32 is cast, to 16 bits");
    results.push_back(cast(call, tensor, dtype, casts));
  }
  if constexpr (kHasCuda) cuda::cast(casts, dtype_of("dtype", dtype), call.context());
  return results;
}

Tensors linear_saving(const Tensor& x, const Tensor& weight, const MaybeTensor& gate_weight, const MaybeTensor& bias,
                      const MaybeTensor& gate_bias, std::int64_t code, double clamp, std::int64_t route) {
  const Call call(x);
  const View input = call.view("x", x);
  const MaybeTensor tensors[] = {weight, gate_weight, bias, gate_bias};
  return run_layer(call, x, Layer(call, input.dtype, input.shape[input.rank - 1], tensors, Form(code, clamp)), route,
                   true);
}

Tensor contiguous(const Tensor& x) {
  require(!x.is_contiguous(), "x is contiguous already");
  return Call(x).contiguous(x);
}

template <class Library>
void implement(Library& library) {
  library.impl("mlp", TORCH_BOX(&mlp));
  library.impl("cast_all", TORCH_BOX(&cast_all));
  library.impl("linear_saving", TORCH_BOX(&linear_saving));
  library.impl("contiguous", TORCH_BOX(&contiguous));
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
