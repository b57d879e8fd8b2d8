// The convolutions of a span. Their inputs are x, the weight and the bias.
#include "torch/derivatives.hpp"
#include "torch/eager.hpp"
#include "torch/linears.hpp"

namespace epifuse::binding {
namespace {

using namespace program;

struct Options {
  explicit Options(Arguments& arguments)
      : stride(arguments.next<Sizes>()),
        padding(arguments.next<Sizes>()),
        dilation(arguments.next<Sizes>()),
        groups(arguments.next<Int>()),
        extra(stride.size()) {}

  Sizes stride, padding, dilation;
  Int groups;
  Sizes extra;  // the padding of a transposed one's result
};

Tensors convolution_forward(Arguments& arguments) {
  arguments.next<Sizes>();
  const Tensors given = arguments.next_few<Tensor>(2);
  const auto bias = arguments.next<MaybeTensor>();
  const auto [stride, padding, dilation, groups, extra] = Options(arguments);
  return {eager::alias(  // of what may be a view
      eager::dispatch("aten::convolution", "", given[0], given[1], bias, stride, padding, dilation, false, extra,
                      groups))};
}

// Eager saves both too, since they choose the kernel.
void convolution_roles(Places places) {
  if (!has(places.inputs[0] | places.inputs[1] | places.inputs[2], kWanted)) return;
  places.items[0] |= kCarries;
  if (!has(places.items[0], kSeeded)) return;
  for (int& each : places.inputs.first(2)) each |= kRead;
  for (int& each : places.inputs) each |= has(each, kWanted) ? kAnswered : 0;
}

Tensors convolution_backward(Arguments& arguments) {
  const Given given(arguments);
  const auto [stride, padding, dilation, groups, extra] = Options(arguments);
  const Tensor grad = given.seeds[0].value(), x = given.inputs[0].value(), weight = given.inputs[1].value();
  const std::array wanted = {given.answered[0] != 0, given.answered[1] != 0, given.answered[2] != 0};
  Tensors all(wanted.size(), grad), answers;
  std::tie(all[0], all[1], all[2]) = eager::dispatch<std::tuple<Tensor, Tensor, Tensor>>(
      "aten::convolution_backward", "", grad, x, weight, std::optional(Sizes{weight.size(0)}), stride, padding,
      dilation, false, extra, groups, torch::headeronly::HeaderOnlyArrayRef<bool>(wanted));
  for (std::size_t at = 0; at < all.size(); ++at) {
    if (wanted.at(at)) answers.push_back(eager::alias(all[at]));
  }
  return answers;
}

// Only Python can ask PyTorch which kernel it would take, and so whether ours has its bits.
Tensors depthwise_forward(Arguments& arguments) {
  arguments.next<Sizes>();
  const Tensors given = arguments.next_few<Tensor>(2);
  const auto results =
      eager::call_python<Tensors>("epifuse_program::depthwise", given[0], given[1], arguments.next<MaybeTensor>());
  require(!results.empty(), "a depthwise convolution failed");
  return {eager::alias(results[0])};
}

void depthwise_roles(Places places) {
  convolution_roles(places);
  if (has(places.inputs[2], kAnswered)) places.inputs[2] |= kRead;
}

Tensors depthwise_going_back(Arguments& arguments) {
  const Given given(arguments);
  const Int wanted = given.answered[0] | given.answered[1] << 1 | given.answered[2] << 2;
  return depthwise_backward(given.seeds[0].value(), given.inputs[0].value(), given.inputs[1].value(), given.inputs[2],
                            wanted);
}

}  // namespace

const Differentiable kConvolution{"convolution", convolution_forward, convolution_roles, convolution_backward};
const Differentiable kDepthwise{"depthwise", depthwise_forward, depthwise_roles, depthwise_going_back};

}  // namespace epifuse::binding
