// An MLP going backward, in one call. Each layer's input gradient takes on the derivative of the
// epilogue before it, and makes that layer's result again for the weight gradient.
#include "torch/eager.hpp"
#include "torch/form.hpp"
#include "torch/linears.hpp"
#include "torch/product.hpp"

namespace epifuse::binding {
namespace {

// As in form.hpp: first and second.
using Two = std::array<MaybeTensor, 2>;

struct Layer {
  Form form;
  std::int64_t wanted = 0;  // kFirst and kSecond stand for the weights
  bool wide = false;        // whether its parameters' gradients are float32
  bool spends = false;      // whether its sums may be overwritten
  Two weights, sums;

  [[nodiscard]] bool trains() const { return (wanted & (kFirst | kSecond)) != 0; }
};

struct Gradients {
  Two sums, biases;
  MaybeTensor result;
};

// Sorts what mlp_saving kept into layers, and checks that they fit x and grad.
std::vector<Layer> read_layers(const Call& call, const View& x, const View& grad,
                               const std::vector<MaybeTensor>& parameters, const Tensors& saved,
                               const std::vector<Form>& forms) {
  auto next = saved.begin();
  const auto take = [&] {
    require(next != saved.end(), "saved has too few tensors");
    return *next++;
  };
  View shape = x;
  std::int64_t& width = shape.shape[x.rank - 1];
  std::vector<Layer> layers;
  layers.reserve(forms.size());
  for (const Form& form : forms) {
    const MaybeTensor* given = &parameters[kTensorsPerLayer * layers.size()];
    Layer& layer = layers.emplace_back(Layer{.form = form, .weights = {weight_of(given[0]), given[1]}});
    View views[2];
    for (int half = 0; half < 2 && layer.weights[half]; ++half) {
      views[half] = projection_of(call, x.dtype, width, *layer.weights[half], {}).weight;
    }
    if (views[1]) require_like({"weight's gate", views[1]}, views[0]);
    width = views[0].shape[0];
    for (int half = 0; half < 2 && views[half] && (!form.is_identity() || layers.size() < forms.size()); ++half) {
      require_like({"a pre-activation", call.view("a pre-activation", layer.sums[half] = take())}, shape);
    }
    width = form.split("weight", views[0], views[1], 0, static_cast<bool>(views[1])).x.shape[0];
  }
  require_like({"grad", grad}, shape);
  return layers;
}

// The gradient of a layer's input, from those of its sums.
void input_gradient(const Tensor& out, const Two& grads, const Layer& layer) {
  eager::multiply(out, *grads[0], *layer.weights[0]);
  if (grads[1]) eager::multiply_add(out, *grads[1], *layer.weights[1]);
}

// Takes the product and the epilogue in one kernel, or else calls `product` for cuBLAS's. Where a clock chooses between
// the two, both must give the same bits, and so cuBLAS's product goes through our GEMM's own epilogue. Returns false if
// the epilogue is left to the caller. A clock runs `harmless()`, which overwrites no operand.
template <class Multiply, class Harmless>
bool through_product(const Call& call, const LinearBackward& fused, std::int64_t route_code, Multiply product,
                     Harmless harmless) {
  const View& x = fused.forward.x;
  const View& value = fused.forward.value;
  Route route(route_code, call, x.dtype, false);
  for (const View& matrix : {x, value ? value : x, fused.grad_next, fused.next_weight}) route.consider(matrix);
  route.consider(gemm::obstacle(fused.forward.epilogue));
  const bool is_timed = route.is_timed(true);
  if (is_timed) route.must_match({fused.grad_next, fused.next_weight, false, true});
  const auto run = [&](const LinearBackward& job, std::optional<int> tiling) {
    const MaybeTensor given = tiling ? std::nullopt : MaybeTensor(product());
    call.with_workspace(gemm::query(job, call.context(), route.loop()), [&](const Context& context) {
      return gemm::run(job, context, {route.loop(), tiling.value_or(gemm::Choice::kAny)}, call.view("grad", given));
    });
  };
  const auto attempt = [&](int tiling) {
    run(harmless(), tiling == kWithCublas ? std::nullopt : std::optional(tiling));
  };
  const gemm::Shape shape{x.shape[0], fused.next_weight.shape[0], x.shape[1],
                          value && is_timed ? gemm::Mode::gated : gemm::Mode::plain};
  const auto choice =
      route.choose({.shape = shape, .is_backward = true, .pays = gemm::backward_pays, .attempt = std::cref(attempt)});
  if (choice || is_timed) run(fused, choice ? std::optional(choice->tiling) : std::nullopt);
  return choice || is_timed;
}

// Goes back through a layer's epilogue. The gradient of its result is `incoming` times the weights of `next`, or for
// the last layer `incoming` itself.
Gradients through_epilogue(const Call& call, const Layer& layer, std::int64_t wanted, const Two& incoming,
                           const Layer* next, std::int64_t route) {
  const Tensor sum = eager::rows(call, *layer.sums[0]);
  const MaybeTensor gate_sum = layer.sums[1] ? MaybeTensor(eager::rows(call, *layer.sums[1])) : std::nullopt;
  Operands operands(call, layer.form, sum, gate_sum, 1);
  LinearBackward fused{.forward = operands.forward};
  if (next != nullptr && !next->weights[1]) {
    fused.grad_next = call.view("grad", incoming[0]);
    fused.next_weight = call.view("weight", next->weights[0]);
  }
  wanted |= layer.wide ? kWideBiases : 0;
  const Tensors results = operands.allocate_gradients(wanted, fused.grads, layer.spends);
  fused.forward = operands.forward;
  LinearBackward trial = fused;
  Tensors scratch;
  const auto harmless = [&]() -> const LinearBackward& {
    if (layer.spends && scratch.empty()) scratch = operands.allocate_gradients(wanted & ~kResult, trial.grads);
    return trial;
  };
  const auto product = [&] {
    Tensor grad = next != nullptr ? call.empty(operands.forward.x) : *incoming[0];
    if (next != nullptr) input_gradient(grad, incoming, *next);
    return grad;
  };
  if (!fused.grad_next || !through_product(call, fused, route, product, harmless)) {
    const Tensor grad = product();
    call.run_with_workspace(ElementwiseBackward{fused.forward, call.view("grad", grad), fused.grads});
  }
  auto result = results.begin();
  const auto take = [&](Wanted which) { return (wanted & which) != 0 ? MaybeTensor(*result++) : std::nullopt; };
  return {{take(kFirst), take(kSecond)}, {take(kFirstBias), take(kSecondBias)}, take(kResult)};
}

}  // namespace

Tensors mlp_backward(const Tensor& grad, const Tensors& saved, const Tensor& x,
                     const std::vector<MaybeTensor>& parameters, const std::vector<std::int64_t>& codes,
                     const std::vector<double>& clamps, std::int64_t route, const std::vector<std::int64_t>& needed,
                     bool wide, bool spends) {
  const Call call(x);
  const View input = call.view("x", x);
  require_floats({"x", input});
  std::vector<Layer> layers =
      read_layers(call, input, call.view("grad", grad), parameters, saved, forms_of(codes, clamps, parameters.size()));
  require(needed.size() == 1 + parameters.size(), "needed must have a flag for x and for each parameter");
  for (std::size_t at = 0; at < parameters.size(); ++at) {
    Layer& layer = layers[at / kTensorsPerLayer];
    require(needed[1 + at] == 0 || parameters[at], "a gradient is wanted for an operand that is not there");
    if (needed[1 + at] != 0) layer.wanted |= 1 << at % kTensorsPerLayer;
    layer.wide = wide;
    layer.spends = spends;
  }
  const bool needs_x = needed[0] != 0;
  const auto wanted_from = [&](std::size_t i) {
    const std::int64_t sums = layers[i].weights[1] ? kFirst | kSecond : kFirst;
    return layers[i].wanted | (i > 0 || needs_x ? sums : 0);
  };

  const Layer& last = layers.back();
  Gradients current;
  if (last.form.is_identity()) {
    const Two whole{eager::rows(call, call.contiguous(grad))};
    if ((last.wanted & kFirstBias) != 0) current.biases[0] = column_sums(call, *whole[0], wide);
    current.sums = whole;
  } else {
    current = through_epilogue(call, last, wanted_from(layers.size() - 1), {eager::rows(call, grad)}, nullptr, route);
  }

  std::vector<MaybeTensor> gradients(needed.size());
  for (std::size_t i = layers.size(); i-- > 0;) {
    const Layer& layer = layers[i];
    Gradients before;
    if (i > 0) {
      const std::int64_t wanted = wanted_from(i - 1) | (layer.trains() ? kResult : 0);
      before = through_epilogue(call, layers[i - 1], wanted, current.sums, &layer, route);
      for (const MaybeTensor& sum : layers[i - 1].sums) {
        if (spends && sum) eager::dispatch("aten::set_", "", *sum);
      }
    } else {
      if (needs_x) input_gradient(eager::rows(call, gradients[0].emplace(call.empty(input))), current.sums, layer);
      if (layer.trains()) before.result = eager::rows(call, x);
    }
    MaybeTensor* own = &gradients[1 + kTensorsPerLayer * i];
    for (int half = 0; half < 2; ++half) {
      own[2 + half] = current.biases[half];
      if ((layer.wanted >> half & 1) == 0) continue;
      own[half] = eager::product(call, eager::transposed(*current.sums[half]), *before.result, layer.wide);
    }
    current = {before.sums, before.biases};  // which frees the result that was made again
  }
  Tensors results;
  for (const MaybeTensor& gradient : gradients) {
    if (gradient) results.push_back(*gradient);
  }
  return results;
}

namespace {

template <class Library>
void implement(Library& library) {
  library.impl("mlp_backward", boxed<mlp_backward>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
