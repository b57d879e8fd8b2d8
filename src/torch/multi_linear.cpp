#include "torch/eager.hpp"
#include "torch/form.hpp"
#include "torch/linears.hpp"
#include "torch/product.hpp"

namespace epifuse::binding {

Tensors multi_linear(const Tensor& x, const Tensors& weights, const std::vector<MaybeTensor>& biases,
                     std::int64_t route_code) {
  const Call call(x);
  require(!weights.empty() && biases.size() == weights.size(),
          "there are %zu weights and %zu biases, but they must be as many, and not 0", weights.size(), biases.size());
  Input input(call, x);
  const std::int64_t m = input.matrix.shape[0];
  Route route(route_code, call, input.matrix.dtype, input.is_batched);
  std::vector<Projection> layers;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Projection& layer =
        layers.emplace_back(projection_of(call, input.matrix.dtype, input.matrix.shape[1], weights[i], biases[i]));
    route.consider(dense(nullptr, input.matrix.dtype, {m, layer.weight.shape[0]}));
    input.weigh(route, layer);
  }
  const auto run = [&](std::optional<gemm::Choice> choice) {
    Tensors results;
    if (choice) {
      input.gather();
      for (Projection& layer : layers) layer.out = input.allocate(layer.weight.shape[0], results);
      raise_unless_ok(gemm::run(MultiLinear{input.matrix, layers, input.late_bias}, call.context(), *choice));
    } else {
      for (std::size_t i = 0; i < weights.size(); ++i) results.push_back(eager::linear(call, x, weights[i], biases[i]));
    }
    return results;
  };
  const auto attempt = [&](int tiling) { tiling == kWithCublas ? run({}) : run({{route.loop(), tiling}}); };
  return run(route.choose(
      {.shape = gemm::shape_of({input.matrix, layers}), .pays = gemm::forward_pays, .attempt = std::cref(attempt)}));
}

Tensors multi_linear_backward(const Tensors& grads, const Tensor& x, const Tensors& weights,
                              const std::vector<std::int64_t>& needed, bool wide) {
  const Call call(x);
  const std::size_t layers = weights.size();
  require(layers > 0 && grads.size() == layers && needed.size() == 1 + 2 * layers,
          "there must be a gradient and two flags for each weight");
  View shape = call.view("x", x);
  require_floats({"x", shape});
  Tensors results, biases;
  if (needed[0] != 0) results.push_back(call.empty(shape));
  MaybeTensor rows;
  for (std::size_t i = 0; i < layers; ++i) {
    shape.shape[shape.rank - 1] = projection_of(call, shape.dtype, x.size(-1), weights[i], {}).weight.shape[0];
    require_like({"grad", call.view("grad", grads[i])}, shape);
    const Tensor grad = eager::rows(call, call.contiguous(grads[i]));
    if (needed[0] != 0)
      (i == 0 ? eager::multiply : eager::multiply_add)(eager::rows(call, results[0]), grad, weights[i]);
    if (needed[1 + i] != 0) {
      if (!rows) rows = eager::rows(call, x);
      results.push_back(eager::product(call, eager::transposed(grad), *rows, wide));
    }
    if (needed[1 + layers + i] != 0) biases.push_back(column_sums(call, grad, wide));
  }
  results.insert(results.end(), biases.begin(), biases.end());
  return results;
}

namespace {

template <class Library>
void implement(Library& library) {
  library.impl("multi_linear", boxed<multi_linear>);
  library.impl("multi_linear_backward", boxed<multi_linear_backward>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
