// The convolutions of a span. Their inputs start with x, the weight and the bias.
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

Int bits_of(const Sizes& flags) {
  Int bits = 0;
  for (std::size_t at = 0; at < flags.size(); ++at) bits |= flags[at] << at;
  return bits;
}

Tensors depthwise_going_back(Arguments& arguments) {
  const Given given(arguments);
  return depthwise_backward(given.seeds[0].value(), given.inputs[0].value(), given.inputs[1].value(), given.inputs[2],
                            bits_of(given.answered));
}

// After the result and the statistics it passes x on, so that backward's kernel adds a residual's gradient.
Tensors normed_forward(Arguments& arguments) {
  arguments.next<Sizes>();
  return NormedConvolution(arguments).run(arguments.next_few<MaybeTensor>(NormedConvolution::kInputs));
}

void normed_roles(Places places) {
  if (has(places.inputs[0], kWanted)) places.items[2] |= kCarries;
  if (has(places.inputs[0], kWanted) && has(places.items[2], kSeeded)) places.inputs[0] |= kAnswered;
  if (std::ranges::none_of(places.inputs, [](int each) { return has(each, kWanted); })) return;
  places.items[0] |= kCarries;
  if (!has(places.items[0], kSeeded)) return;
  places.items[1] |= kRead;
  for (int& each : places.inputs) each |= kRead | (has(each, kWanted) ? kAnswered : 0);
}

Tensors normed_backward(Arguments& arguments) {
  const Given given(arguments);
  if (!given.seeds[0]) return {given.seeds[2].value()};
  const MaybeTensors& inputs = given.inputs;
  return norm_conv1d_backward(*given.seeds[0], given.seeds[2], given.items[1].value(), inputs[0].value(),
                              inputs[1].value(), inputs[2], inputs[3], inputs[4], arguments.next<Int>(),
                              bits_of(given.answered));
}

}  // namespace

NormedConvolution::NormedConvolution(Arguments& arguments)
    : norm(arguments.next<Int>()), dtype(kFloatTypes.at(arguments.next<Int>())), eps(arguments.scalars().back()) {}

Tensors NormedConvolution::run(std::span<const MaybeTensor> inputs) const {
  const auto [y, statistics] =
      norm_conv1d(inputs[0].value(), inputs[1].value(), inputs[2], inputs[3], inputs[4], norm, eps, dtype);
  return {y, statistics};
}

const Differentiable kNormedConvolution{"normed convolution", normed_forward, normed_roles, normed_backward};
const Differentiable kConvolution{"convolution", convolution_forward, convolution_roles, convolution_backward};
const Differentiable kDepthwise{"depthwise", depthwise_forward, depthwise_roles, depthwise_going_back};

}  // namespace epifuse::binding
