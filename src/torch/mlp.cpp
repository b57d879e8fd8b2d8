// An MLP going forward, in one call, since at small sizes the host is the limit.
#include "torch/autocast.hpp"
#include "torch/concatenation.hpp"
#include "torch/eager.hpp"
#include "torch/layer.hpp"
#include "torch/linears.hpp"

namespace epifuse::binding {
namespace {

// The result, between its `neighbours` if there are any. With `saves`, then each layer's pre-activations. A last layer
// with no epilogue has none. With a `dtype`, operands are cast to it.
Tensors run_layers(Tensor& x, const std::vector<MaybeTensor>& given, const std::vector<Form>& forms, std::int64_t route,
                   std::optional<ScalarType> dtype, bool saves, const Neighbours* neighbours = nullptr) {
  const Call call(x);
  std::vector<MaybeTensor> parameters = given;
  std::optional<Autocast> autocast;
  if (dtype) {
    x = autocast.emplace(call, *dtype).cast("x", x);
    autocast->reserve(given);
    for (std::size_t at = 0; at < given.size(); ++at) {
      if (given[at]) parameters[at] = autocast->cast(at % kTensorsPerLayer < 2 ? "weight" : "bias", *given[at]);
    }
  }
  const View input = call.view("x", x);
  require_floats({"x", input});
  std::vector<Layer> layers;
  layers.reserve(forms.size());
  for (const Form& form : forms) {
    const std::int64_t depth = layers.empty() ? input.shape[input.rank - 1] : layers.back().width();
    layers.emplace_back(call, input.dtype, depth, std::span(parameters).subspan(kTensorsPerLayer * layers.size()),
                        form);
  }
  std::optional<Concatenation> joined;
  if (neighbours != nullptr) joined.emplace(call, *neighbours, input, layers.back().width());
  if (autocast) autocast->launch();

  Tensors kept(1);  // the first is the next layer's input
  bool follows_ours = dtype.has_value();
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const bool is_plain = forms[i].is_identity();
    const bool is_last = i + 1 == layers.size();
    const View out = is_last && joined ? joined->place() : View{};
    const auto [results, took_ours] =
        run_layer(call, i == 0 ? x : kept.front(), layers[i], {route, saves && !is_plain, follows_ours, out});
    follows_ours = took_ours;
    kept.front() = is_last && joined ? joined->finish() : results.front();
    if (!saves) continue;
    kept.insert(kept.end(), results.begin() + (is_plain && !is_last ? 0 : 1), results.end());
  }
  return kept;
}

}  // namespace

Tensor mlp_taking(Tensor& x, const std::vector<MaybeTensor>& parameters, const std::vector<std::int64_t>& codes,
                  const std::vector<double>& clamps, std::int64_t route) {
  return run_layers(x, parameters, forms_of(codes, clamps, parameters.size()), route, {}, false).front();
}

Tensor mlp_between(const Tensors& before, const Tensors& after, Tensor x, const std::vector<MaybeTensor>& parameters,
                   const std::vector<std::int64_t>& codes, const std::vector<double>& clamps, std::int64_t route) {
  const Neighbours neighbours{before, after};
  return run_layers(x, parameters, forms_of(codes, clamps, parameters.size()), route, {}, false, &neighbours).front();
}

Tensors mlp_saving(Tensor x, const std::vector<MaybeTensor>& parameters, const std::vector<std::int64_t>& codes,
                   const std::vector<double>& clamps, std::int64_t route) {
  const std::vector<Form> forms = forms_of(codes, clamps, parameters.size());
  Tensors kept = run_layers(x, parameters, forms, route, {}, true);
  // F.linear may give a view, and autograd would not let our caller edit that.
  if (forms.back().is_identity()) kept.front() = eager::alias(kept.front());
  return kept;
}

namespace {

Tensor mlp(Tensor x, const std::vector<MaybeTensor>& parameters, const std::vector<std::int64_t>& codes,
           const std::vector<double>& clamps, std::int64_t route, std::optional<ScalarType> dtype) {
  return run_layers(x, parameters, forms_of(codes, clamps, parameters.size()), route, dtype, false).front();
}

template <class Library>
void implement(Library& library) {
  library.impl("mlp", boxed<mlp>);
  library.impl("mlp_between", boxed<mlp_between>);
  library.impl("mlp_saving", boxed<mlp_saving>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
