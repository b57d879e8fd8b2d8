#include "torch/calls.hpp"

#include <algorithm>

#include "torch/derivatives.hpp"
#include "torch/eager.hpp"
#include "torch/linears.hpp"

namespace epifuse::binding {

using program::Sizes;

Tensor& Arguments::take_first() {
  inputs_read_ = tensors_read_ = 1;
  return inputs_.at(0);
}

std::int64_t Arguments::route() {
  const Int usual = next<Int>();
  return route_ != 0 ? route_ : usual;
}

namespace {

template <std::size_t kSize>
struct Text {
  constexpr Text(const char (&text)[kSize]) { std::copy_n(text, kSize, letters); }  // NOLINT(*-explicit-*)

  char letters[kSize]{};
};

// One of PyTorch's operators, with the types of its schema.
template <Text kName, Text kOverload, class... Types>
Tensors pytorchs(Arguments& arguments) {
  const std::tuple<Types...> read{arguments.next<Types>()...};
  return {
      std::apply([](const auto&... each) { return eager::dispatch(kName.letters, kOverload.letters, each...); }, read)};
}

template <Text kName>
constexpr auto kDirectConvolution = pytorchs<kName, "", Tensor, Tensor, MaybeTensor, Sizes, Sizes, Sizes, Int>;

template <Text kName, Text kOverload>
constexpr auto kTransposedConvolution =
    pytorchs<kName, kOverload, Tensor, Tensor, MaybeTensor, Sizes, Sizes, Sizes, Int, Sizes>;

// After its parameters come the tensors that go before and after the result, and after their counts the forms.
Tensors whole_mlp(Arguments& arguments) {
  Tensor& x = arguments.take_first();
  const Int route = arguments.route(), first = arguments.next<Int>(), last = arguments.next<Int>();
  const auto forms = arguments.next<Sizes>();
  const auto parameters = arguments.next_few<MaybeTensor>(arguments.inputs_left() - first - last);
  if (first + last == 0) return {mlp_taking(x, parameters, forms, arguments.scalars(), route)};
  const Tensors before = arguments.next_few<Tensor>(first), after = arguments.next_few<Tensor>(last);
  return {mlp_between(before, after, x, parameters, forms, arguments.scalars(), route)};
}

Tensors merged_linears(Arguments& arguments) {
  const auto x = arguments.next<Tensor>();
  const Tensors weights = arguments.next_few<Tensor>(arguments.inputs_left() / 2);
  return multi_linear(x, weights, arguments.next_few<MaybeTensor>(weights.size()), arguments.route());
}

Tensors linear_apart(Arguments& arguments) {
  const Tensors given = arguments.next_few<Tensor>(3);
  if (given[0].dim() != 2) return {};
  return {eager::dispatch("aten::linear", "", given[0], given[1], MaybeTensor()), given[2]};
}

Tensors convolution_apart(Arguments& arguments) {
  const Tensors given = arguments.next_few<Tensor>(2);
  const auto bias = arguments.next<MaybeTensor>();
  const auto options = arguments.next_few<Sizes>(3);
  Tensors results{eager::dispatch("aten::convolution", "", given[0], given[1], MaybeTensor(), options[0], options[1],
                                  options[2], false, Sizes(options[0].size()), arguments.next<Int>())};
  if (bias) results.push_back(*bias);
  return results;
}

// Of one tap, on a channels-last image.
Tensors convolution_as_product(Arguments& arguments) {
  const auto x = arguments.next<Tensor>(), weight = arguments.next<Tensor>();
  const Int depth = x.size(1), width = weight.size(0), line = x.size(3), pixels = x.size(2) * line;
  const auto matrix = [&](const Tensor& of) {
    return eager::restrided(of, {of.numel() / depth, depth}, {depth, 1}, 0);
  };
  const Tensor rows = eager::dispatch("aten::linear", "", matrix(x), matrix(weight), MaybeTensor());
  Tensors results{
      eager::restrided(rows, {x.size(0), width, x.size(2), line}, {pixels * width, 1, line * width, width}, 0)};
  if (const auto bias = arguments.next<MaybeTensor>()) results.push_back(*bias);
  return results;
}

Tensors depthwise_convolution(Arguments& arguments) {
  const Tensors given = arguments.next_few<Tensor>(2);
  return {depthwise(given[0], given[1], arguments.next<MaybeTensor>())};
}

constexpr CallRow kCalls[] = {
    {"mlp", whole_mlp},
    {"multi_linear", merged_linears},
    {"linear, bias apart", linear_apart},
    {"convolution, bias apart", convolution_apart, Approval::by_asking},
    {"convolution, channels last", convolution_apart, Approval::by_trial},
    {"convolution, as a product", convolution_as_product, Approval::by_trial},
    {"depthwise", depthwise_convolution, Approval::by_asking},
    {"linear", pytorchs<"aten::linear", "", Tensor, Tensor, MaybeTensor>},
    {"matmul", pytorchs<"aten::matmul", "", Tensor, Tensor>},
    {"bmm", pytorchs<"aten::bmm", "", Tensor, Tensor>},
    {"scaled_mm",
     pytorchs<"aten::_scaled_mm", "", Tensor, Tensor, Tensor, Tensor, MaybeTensor, MaybeTensor, MaybeFloatType, bool>},
    {"attention", pytorchs<"aten::scaled_dot_product_attention", "", Tensor, Tensor, Tensor, MaybeTensor, double, bool,
                           MaybeDouble, bool>},
    {"conv1d", kDirectConvolution<"aten::conv1d">},
    {"conv2d", kDirectConvolution<"aten::conv2d">},
    {"conv3d", kDirectConvolution<"aten::conv3d">},
    {"conv_transpose1d", kTransposedConvolution<"aten::conv_transpose1d", "">},
    {"conv_transpose2d", kTransposedConvolution<"aten::conv_transpose2d", "input">},
    {"conv_transpose3d", kTransposedConvolution<"aten::conv_transpose3d", "input">},
    {"batch_norm", pytorchs<"aten::batch_norm", "", Tensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, bool,
                            double, double, bool>},
    {"layer_norm", pytorchs<"aten::layer_norm", "", Tensor, Sizes, MaybeTensor, MaybeTensor, double, bool>},
    {"group_norm", pytorchs<"aten::group_norm", "", Tensor, Int, MaybeTensor, MaybeTensor, double, bool>},
    {"rms_norm", pytorchs<"aten::rms_norm", "", Tensor, Sizes, MaybeTensor, MaybeDouble>},
    {"softmax", pytorchs<"aten::softmax", "int", Tensor, Int, MaybeFloatType>},
    {"log_softmax", pytorchs<"aten::log_softmax", "int", Tensor, Int, MaybeFloatType>},
};

}  // namespace

const CallRow* call_row(std::string_view node_name) {
  const std::string_view name = node_name.substr(kCallPrefix.size());
  const auto* found = std::ranges::find(kCalls, name, &CallRow::name);
  return found == std::end(kCalls) ? span_row(name) : found;
}

}  // namespace epifuse::binding
