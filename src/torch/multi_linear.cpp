#include "torch/eager.hpp"
#include "torch/product.hpp"

namespace epifuse::binding {
namespace {

Tensors multi_linear(const Tensor& x, const Tensors& weights, const std::vector<MaybeTensor>& biases,
                     std::int64_t route_code) {
  const Call call(x);
  const Gpu gpu = gpu_of(call.context());
  require(!weights.empty() && biases.size() == weights.size(),
          "there are %zu weights and %zu biases, but they must be as many, and not 0", weights.size(), biases.size());
  Input input(call, x);
  const std::int64_t m = input.matrix.shape[0];
  Route route(route_code, gpu, input.late_bias);
  std::vector<Projection> layers;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Projection& layer =
        layers.emplace_back(projection_of(call, input.matrix.dtype, input.matrix.shape[1], weights[i], biases[i]));
    route.consider(dense(nullptr, input.matrix.dtype, {m, layer.weight.shape[0]}));
    input.weigh(route, layer);
  }
  route.prefer([&] { return gemm::forward_pays(gemm::shape_of({input.matrix, layers}), gpu); },
               "cuBLAS is faster at this shape");

  Tensors results;
  if (route.takes_hopper()) {
    input.gather();
    for (Projection& layer : layers) layer.out = input.allocate(layer.weight.shape[0], results);
    raise_unless_ok(gemm::run(MultiLinear{input.matrix, layers, input.late_bias}, call.context(), route.tiling()));
  } else {
    for (std::size_t i = 0; i < weights.size(); ++i) results.push_back(eager::linear(call, x, weights[i], biases[i]));
  }
  return results;
}

template <class Library>
void implement(Library& library) {
  library.impl("multi_linear", TORCH_BOX(&multi_linear));
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
