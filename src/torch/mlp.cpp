// A chain of linear layers going forward, in one call, since at small sizes the host is the limit.
// Each layer takes the hopper route, or PyTorch's GEMM and then our elementwise kernel.
#include "copy/copy.hpp"
#include "torch/eager.hpp"
#include "torch/form.hpp"
#include "torch/product.hpp"

namespace epifuse::binding {
namespace {

// A layer whose tensors fit an input of this dtype and width.
struct Layer {
  Layer(const Call& call, DType dtype, std::int64_t depth, std::span<const MaybeTensor> tensors, const Form& layer_form)
      : weight(weight_of(tensors[0])),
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
  if (form.is_identity() && !Route::forces_hopper(route_code))
    return {eager::linear(call, x, layer.weight, layer.bias)};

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

  const Tensor sum = eager::linear(call, x, layer.weight, layer.bias);
  const MaybeTensor gate_sum =
      layer.gate_weight ? MaybeTensor(eager::linear(call, x, *layer.gate_weight, layer.gate_bias)) : std::nullopt;
  Operands operands(call, form, sum, gate_sum, -1);
  Tensors results{operands.allocate_result()};
  call.run(operands.forward);
  if (saves) results.push_back(sum);
  if (saves && gate_sum) results.push_back(*gate_sum);
  return results;
}

// Autocast. Float32 tensors get their new memory now, and their values from `casts`.
Tensor cast(const Call& call, const char* name, const Tensor& tensor, ScalarType type, cuda::Casts& casts) {
  const View from = call.view(name, tensor);
  if (tensor.scalar_type() == type || !computes_in(from.dtype)) return tensor;
  View model = from;
  model.dtype = dtype_of("dtype", type);
  const bool is_simple = tensor.is_cuda() && from.dtype == DType::float32 && size_of(model.dtype) == 2 &&
                         tensor.is_contiguous() && aligned(from.data, 16) && count(from) % 4 == 0;
  if (!is_simple || casts.size == cuda::Casts::kMost) return eager::to(call, tensor, type);
  Tensor result = call.empty(model);
  casts.jobs[casts.size++] = {static_cast<const float*>(from.data), result.data_ptr(), count(from)};
  return result;
}

// The result. With `saves`, then for each layer: those of its weights that were cast, and its pre-activations.
// A last layer with no epilogue has none. With a `dtype`, all operands are cast to it.
Tensors run_chain(const Tensor& x, const std::vector<MaybeTensor>& given, const std::vector<Form>& forms,
                  std::int64_t route, std::optional<ScalarType> dtype, bool saves) {
  const Call call(x);
  cuda::Casts casts;
  Tensors kept{x};  // the first is the next layer's input
  std::vector<MaybeTensor> parameters = given;
  if (dtype) {
    kept.front() = cast(call, "x", x, *dtype, casts);
    for (std::size_t at = 0; at < given.size(); ++at) {
      const char* name = at % kTensorsPerLayer < 2 ? "weight" : "bias";
      if (given[at]) parameters[at] = cast(call, name, *given[at], *dtype, casts);
    }
  }
  const View input = call.view("x", kept.front());
  require_floats({"x", input});
  std::vector<Layer> layers;
  layers.reserve(forms.size());
  for (const Form& form : forms) {
    const std::int64_t depth = layers.empty() ? input.shape[input.rank - 1] : layers.back().width();
    layers.emplace_back(call, input.dtype, depth, std::span(parameters).subspan(kTensorsPerLayer * layers.size()),
                        form);
  }
  if constexpr (kHasCuda) cuda::cast(casts, input.dtype, call.context());

  for (std::size_t i = 0; i < layers.size(); ++i) {
    const bool is_plain = forms[i].is_identity();
    const Tensors results = run_layer(call, kept.front(), layers[i], route, saves && !is_plain);
    kept.front() = results.front();
    if (!saves) continue;
    for (const std::size_t at : {kTensorsPerLayer * i, kTensorsPerLayer * i + 1}) {
      if (given[at] && given[at]->get() != parameters[at]->get()) kept.push_back(*parameters[at]);
    }
    kept.insert(kept.end(), results.begin() + (is_plain && i + 1 < layers.size() ? 0 : 1), results.end());
  }
  return kept;
}

Tensor mlp(const Tensor& x, const std::vector<MaybeTensor>& parameters, const std::vector<std::int64_t>& codes,
           const std::vector<double>& clamps, std::int64_t route, std::optional<ScalarType> dtype) {
  return run_chain(x, parameters, forms_of(codes, clamps, parameters.size()), route, dtype, false).front();
}

Tensors mlp_saving(const Tensor& x, const std::vector<MaybeTensor>& parameters, const std::vector<std::int64_t>& codes,
                   const std::vector<double>& clamps, std::int64_t route, std::optional<ScalarType> dtype) {
  const std::vector<Form> forms = forms_of(codes, clamps, parameters.size());
  Tensors kept = run_chain(x, parameters, forms, route, dtype, true);
  // F.linear may give a view, and autograd would not let our caller edit that.
  if (forms.back().is_identity()) kept.front() = eager::alias(kept.front());
  return kept;
}

template <class Library>
void implement(Library& library) {
  library.impl("mlp", TORCH_BOX(&mlp));
  library.impl("mlp_saving", TORCH_BOX(&mlp_saving));
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
