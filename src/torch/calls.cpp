// The calls of a program that need no Python. python/epifuse/_program/calls.py lays their arguments out.
#include "torch/eager.hpp"
#include "torch/linears.hpp"
#include "torch/runner.hpp"

namespace epifuse::binding {
namespace {

// Its sizes are the route and how many tensors go before and after the result, and then the forms.
Tensor chain(Tensor& x, const std::vector<MaybeTensor>& given, const Ints& sizes, const std::vector<double>& clamps,
             std::int64_t route) {
  const Ints forms(sizes.begin() + 3, sizes.end());
  const auto neighbours = given.end() - sizes[1] - sizes[2];
  const std::vector<MaybeTensor> parameters(given.begin() + 1, neighbours);
  if (neighbours == given.end()) return mlp_taking(x, parameters, forms, clamps, route);
  Tensors before, after;
  for (auto each = neighbours; each != given.end(); ++each)
    (each - neighbours < sizes[1] ? before : after).push_back(**each);
  return mlp_between(before, after, x, parameters, forms, clamps, route);
}

// Its sizes are the groups, and then the stride, padding and dilation of each axis.
Tensor convolution(const Tensor& x, const Tensor& weight, const Ints& sizes) {
  const std::int64_t axes = std::ssize(sizes) / 3;
  const auto option = [&](int which) {
    return Ints(sizes.begin() + 1 + which * axes, sizes.begin() + 1 + (which + 1) * axes);
  };
  return eager::dispatch("aten::convolution", "", x, weight, MaybeTensor(), option(0), option(1), option(2), false,
                         Ints(axes), sizes[0]);
}

// Of one tap, on a channels-last image.
Tensor convolution_as_product(const Tensor& x, const Tensor& weight) {
  const std::int64_t depth = x.size(1), width = weight.size(0), line = x.size(3), pixels = x.size(2) * line;
  const auto matrix = [&](const Tensor& of) {
    return eager::restrided(of, {of.numel() / depth, depth}, {depth, 1}, 0);
  };
  const Tensor rows = eager::dispatch("aten::linear", "", matrix(x), matrix(weight), MaybeTensor());
  return eager::restrided(rows, {x.size(0), width, x.size(2), line}, {pixels * width, 1, line * width, width}, 0);
}

}  // namespace

bool needs_approval(const program::Node& node) { return node.name.starts_with("call convolution"); }

std::optional<Tensors> call_natively(const program::Node& node, Tensors& inputs, std::int64_t route) {
  std::vector<MaybeTensor> given;
  given.reserve(node.inputs.size());
  auto next = inputs.begin();
  for (const int id : node.inputs) given.push_back(id == program::kAbsent ? std::nullopt : MaybeTensor(*next++));
  Ints sizes;
  for (const program::Size& size : node.sizes) sizes.push_back(size.value);

  if (node.name == "call linear") return Tensors{eager::dispatch("aten::linear", "", *given[0], *given[1], given[2])};
  if (node.name == "call linear, bias apart" && given[0]->dim() == 2) {
    return Tensors{eager::dispatch("aten::linear", "", *given[0], *given[1], MaybeTensor()), *given[2]};
  }
  if (node.name == "call convolution, bias apart") return Tensors{convolution(*given[0], *given[1], sizes), *given[2]};
  if (node.name == "call convolution, as a product") {
    const Tensor product = convolution_as_product(*given[0], *given[1]);
    return given[2] ? Tensors{product, *given[2]} : Tensors{product};
  }
  if (node.name == "call matmul") return Tensors{eager::dispatch("aten::matmul", "", *given[0], *given[1])};
  if (node.name == "call bmm") return Tensors{eager::dispatch("aten::bmm", "", *given[0], *given[1])};
  if (node.name == "call attention") {
    const auto scale = node.scalars.empty() ? std::nullopt : std::optional(node.scalars[0]);
    return Tensors{eager::dispatch("aten::scaled_dot_product_attention", "", *given[0], *given[1], *given[2], given[3],
                                   0., sizes[0] != 0, scale, sizes[1] != 0)};
  }
  if (node.name == "call mlp") {
    given[0].reset();
    return Tensors{chain(inputs[0], given, sizes, node.scalars, route != 0 ? route : sizes[0])};
  }
  if (node.name == "call multi_linear") {
    const auto biases = given.begin() + 1 + std::ssize(given) / 2;
    const Tensors weights(inputs.begin() + 1, inputs.begin() + (biases - given.begin()));
    return multi_linear(*given[0], weights, std::vector(biases, given.end()), route != 0 ? route : sizes[0]);
  }
  return {};
}

}  // namespace epifuse::binding
