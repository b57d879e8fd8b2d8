#include "torch/layer.hpp"

#include "torch/eager.hpp"

namespace epifuse::binding {
namespace {

View rows_in(const View& slice) {
  View rows = dense(slice.data, slice.dtype, {rows_of(slice), slice.shape[slice.rank - 1]});
  if (slice.rank > 1) rows.strides[0] = slice.strides[slice.rank - 2];
  return rows;
}

Tensors run_in_one_kernel(const Call& call, Input& input, const Layer& layer, gemm::Choice choice,
                          const Request& request) {
  Tensors results;
  input.gather();
  const View out = request.out ? rows_in(request.out) : input.allocate(layer.width(), results);
  const View saved = request.saves ? input.allocate(layer.first.weight.shape[0], results) : View{};
  const Halves sums =
      layer.split(saved, request.saves && layer.gate_weight ? input.allocate(layer.width(), results) : View{}, 1);
  const Linear product{input.matrix,
                       {layer.weights.x, layer.biases.x, sums.x},
                       {layer.weights.value, layer.biases.value, sums.value},
                       out,
                       layer.form.epilogue,
                       input.late_bias};
  raise_unless_ok(gemm::run(product, call.context(), choice));
  return results;
}

void let_go(Tensor& x) { const Tensor last = std::move(x); }

Tensors run_portably(const Call& call, Tensor& x, const Layer& layer, const Request& request) {
  const Tensor sum = eager::linear(call, x, layer.weight, layer.bias);
  const MaybeTensor gate_sum =
      layer.gate_weight ? MaybeTensor(eager::linear(call, x, *layer.gate_weight, layer.gate_bias)) : std::nullopt;
  let_go(x);
  if (layer.form.is_identity() && !request.out) return {sum};
  Operands operands(call, layer.form, sum, gate_sum, -1);
  Tensors results;
  operands.forward.out = request.out;
  if (!request.out) results.push_back(operands.allocate_result());
  call.run(operands.forward);
  if (request.saves) results.push_back(sum);
  if (request.saves && gate_sum) results.push_back(*gate_sum);
  return results;
}

std::optional<Tensors> run_if_ours(const Call& call, const Tensor& x, const Layer& layer, const Request& request) {
  const Form& form = layer.form;
  if (form.is_identity() && !request.follows_ours && !Route::is_forced(request.route)) return {};

  Input input(call, x);
  const gemm::Shape shape{input.matrix.shape[0], input.matrix.shape[1], layer.width(),
                          form.gated ? gemm::Mode::gated : gemm::Mode::plain};
  Route route(request.route, call, input.matrix.dtype, input.is_batched);
  route.prefer(!form.is_identity() || route.needs_no_trial(), "a plain layer gains less than its trial would cost");
  input.weigh(route, layer.first);
  if (layer.gate_weight) input.weigh(route, layer.second);
  route.consider(request.out ? rows_in(request.out) : dense(nullptr, input.matrix.dtype, {shape.m, shape.n}));
  route.consider(gemm::obstacle(form.epilogue));
  const auto attempt = [&](int tiling) {
    Tensor copy = x;
    tiling == kWithCublas ? run_portably(call, copy, layer, request)
                          : run_in_one_kernel(call, input, layer, {route.loop(), tiling}, request);
  };
  const auto choice = route.choose({.shape = shape,
                                    .saves = request.saves,
                                    .pays = form.is_identity() ? gemm::plain_pays : gemm::forward_pays,
                                    .attempt = std::cref(attempt)});
  return choice ? std::optional(run_in_one_kernel(call, input, layer, *choice, request)) : std::nullopt;
}

}  // namespace

Results run_layer(const Call& call, Tensor& x, const Layer& layer, const Request& request) {
  std::optional<Tensors> results = run_if_ours(call, x, layer, request);
  if (!results) return {run_portably(call, x, layer, request)};
  let_go(x);
  return {*std::move(results), true};
}

}  // namespace epifuse::binding
