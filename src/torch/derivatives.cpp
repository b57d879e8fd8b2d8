#include "torch/derivatives.hpp"

#include <algorithm>

#include "passes/derive.hpp"
#include "torch/autocast.hpp"
#include "torch/eager.hpp"
#include "torch/form.hpp"
#include "torch/linears.hpp"
#include "torch/product.hpp"
#include "torch/runner.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

using namespace program;
using Int = std::int64_t;
using MaybeTensors = std::vector<MaybeTensor>;

// A backward program's sizes end with these flags, counted from the end.
enum Flag : std::uint8_t { kGivesWideProducts = 1, kSpends };

struct Places {
  std::span<int> inputs, items;
};

bool has(int roles, Role role) { return (roles & role) != 0; }

// A backward call's arguments.
struct Given {
  explicit Given(Arguments& arguments) : answered(arguments.next<Sizes>()) {
    const std::size_t count = (arguments.inputs_left() - answered.size()) / 2;
    seeds = arguments.next_few<MaybeTensor>(count);
    inputs = arguments.next_few<MaybeTensor>(answered.size());
    items = arguments.next_few<MaybeTensor>(count);
  }

  Sizes answered;
  MaybeTensors seeds, inputs, items;
};

Tensors those_there(std::span<const MaybeTensor> tensors) {
  Tensors there;
  for (const MaybeTensor& each : tensors) {
    if (each) there.push_back(*each);
  }
  return there;
}

// Layouts

Tensor layout_with(std::span<const Int> shape, std::span<const Int> strides, std::int32_t dtype_code) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), dtype_code,
                                                  aoti_torch_device_type_meta(), -1, &handle));
  return Tensor(handle);
}

Tensors layout(Arguments& arguments) {
  const auto x = arguments.next<Tensor>();
  return {layout_with(x.sizes(), x.strides(), dtype_code_of(x))};
}

// The numbers are the strides of a tensor with no elements, so that a replay gives them back like any result's.
Tensors note_layouts(Arguments& arguments) {
  const int device = device_of(arguments.next<Tensor>());
  Sizes numbers{1};
  while (arguments.inputs_left() > 0) append_layout(numbers, arguments.next<Tensor>());
  Sizes shape(numbers.size(), 1);
  shape[0] = 0;
  return {allocate(shape, numbers, aoti_torch_dtype_uint8(), device)};
}

Tensors read_layouts(Arguments& arguments) {
  const auto notes = arguments.next<Tensor>();
  Tensors layouts;
  for (auto left = std::span<const Int>(notes.strides()).subspan(1); !left.empty();) {
    const auto rank = static_cast<std::size_t>(left[2]);
    layouts.push_back(layout_with(left.subspan(3, rank), left.subspan(3 + rank, rank), static_cast<int>(left[0])));
    left = left.subspan(3 + 2 * rank);
  }
  return layouts;
}

// An operand of which a product's backward reads only the shape, on the device of `other`.
Tensor on_device(const Tensor& operand, const Tensor& other) {
  if (operand.is_cuda() || operand.is_cpu()) return operand;
  return eager::restrided(other, operand.sizes(), Sizes(operand.dim()), 0);
}

Tensors accumulate(Arguments& arguments) {
  const Tensors terms = arguments.next_few<Tensor>(2);
  return {eager::add(Call(terms[0]), terms[0], terms[1])};
}

// Chains

Tensors chain_forward(Arguments& arguments) {
  Tensors inputs = arguments.next_few<Tensor>(arguments.next<Sizes>().size());
  Runner& chain = Runner::at(arguments.next<Int>());
  return chain.run(std::move(inputs), arguments.next<Sizes>(), 0);
}

// After the forward's sizes come the derivative's address, and which of the call's inputs it takes.
Tensors chain_backward(Arguments& arguments) {
  arguments.next<Sizes>();
  arguments.next<Int>();
  const auto sizes = arguments.next<Sizes>();
  Runner& derivative = Runner::at(arguments.next<Int>());
  const MaybeTensors given = arguments.next_few<MaybeTensor>(arguments.inputs_left());
  Tensors inputs;
  for (const Int place : arguments.next<Sizes>()) inputs.push_back(given.at(place).value());
  return derivative.run(std::move(inputs), sizes, 0);
}

// Autocast's casts of weights. A gradient passes through as it is, since the product has made it in float32 if it can.

Tensors casts_forward(Arguments& arguments) {
  const Tensors weights = arguments.next_few<Tensor>(arguments.next<Sizes>().size());
  return cast_all(weights, arguments.next<bool>() ? ScalarType::BFloat16 : ScalarType::Half);
}

void casts_roles(Places places) {
  for (std::size_t at = 0; at < places.inputs.size(); ++at) {
    if (!has(places.inputs[at], kWanted)) continue;
    places.items[at] |= kCarries;
    if (has(places.items[at], kSeeded)) places.inputs[at] |= kAnswered;
  }
}

Tensors casts_backward(Arguments& arguments) { return those_there(Given(arguments).seeds); }

// Products. Their inputs are x and the parameters, and their sizes start with the route and whether there are casts.

// Eager multiplies a strided batch in one product only if the weight needs a gradient, which a cast of ours lacks.
MaybeTensors parameters_for(const Tensor& x, const Sizes& wanted, Arguments& arguments) {
  MaybeTensors parameters = arguments.next_few<MaybeTensor>(arguments.inputs_left());
  const bool is_batched = Input(Call(x), x).is_batched;
  for (std::size_t at = 0; is_batched && at < parameters.size(); ++at) {
    if (MaybeTensor& each = parameters[at]; each && wanted[1 + at] != 0)
      each = eager::dispatch("aten::requires_grad_", "", eager::alias(*each), true);
  }
  return parameters;
}

// Eager lays x's gradient out as x, if that lies column by column and was multiplied in one product.
void lay_out_like(const Tensor& x, bool is_one_product, Tensor& gradient) {
  if (x.is_contiguous() || !(x.dim() == 2 || is_one_product)) return;
  Int step = 1;
  for (Int turn = x.dim() - 2; turn >= -1; --turn) {
    const Int axis = turn < 0 ? x.dim() - 1 : turn;
    if (x.size(axis) != 1 && x.stride(axis) != step) return;
    step *= x.size(axis);
  }
  Tensor laid_out = allocate(x.sizes(), x.strides(), dtype_code_of(gradient), device_of(gradient));
  gradient = torch::stable::copy_(laid_out, gradient);
}

// The weights come before the biases. A plain layer is PyTorch's own, whatever route is forced.
Tensors linears_forward(Arguments& arguments) {
  const auto wanted = arguments.next<Sizes>();
  const auto x = arguments.next<Tensor>();
  const MaybeTensors parameters = parameters_for(x, wanted, arguments);
  const auto half = parameters.begin() + std::ssize(parameters) / 2;
  Tensors results = parameters.size() == 2 ? Tensors{eager::linear(Call(x), x, weight_of(parameters[0]), parameters[1])}
                                           : multi_linear(x, those_there({parameters.begin(), half}),
                                                          {half, parameters.end()}, arguments.route());
  for (Tensor& each : results) each = eager::alias(each);  // of what may be a view, which no caller could edit
  return results;
}

void linears_roles(Places places) {
  int& x = places.inputs[0];
  const std::size_t layers = places.items.size();
  for (std::size_t at = 0; at < layers; ++at) {
    int &weight = places.inputs[1 + at], &bias = places.inputs[1 + layers + at];
    if (!has(x | weight | bias, kWanted)) continue;
    places.items[at] |= kCarries;
    if (!has(places.items[at], kSeeded)) continue;
    x |= has(weight, kWanted) ? kRead : kMeasured;
    weight |= has(x, kWanted) ? kRead : kMeasured;
    for (int* each : {&x, &weight, &bias}) *each |= has(*each, kWanted) ? kAnswered : 0;
  }
}

Tensors linears_backward(Arguments& arguments) {
  const Given given(arguments);
  const std::size_t layers = given.seeds.size();
  const Tensors grads = those_there(given.seeds);
  Tensors weights;
  Sizes needed{given.answered[0]};
  for (std::size_t at = 0; at < 2 * layers; ++at) {
    if (!given.seeds[at % layers]) continue;
    needed.push_back(given.answered[1 + at]);
    if (at < layers) weights.push_back(on_device(weight_of(given.inputs[1 + at]), grads[0]));
  }
  arguments.next<Int>();
  const bool wide = arguments.next<bool>() && arguments.from_end(kGivesWideProducts) != 0;
  const Tensor x = given.inputs[0].value();
  Tensors results = multi_linear_backward(grads, on_device(x, grads[0]), weights, needed, wide);
  if (needed[0] != 0) lay_out_like(x, needed[grads.size()] != 0, results[0]);
  return results;
}

// After the result come the sums that its backward reads.
Tensors mlp_forward(Arguments& arguments) {
  const auto wanted = arguments.next<Sizes>();
  const auto x = arguments.next<Tensor>();
  const MaybeTensors parameters = parameters_for(x, wanted, arguments);
  const Int route = arguments.route();
  arguments.next<bool>();
  return mlp_saving(x, parameters, arguments.next<Sizes>(), arguments.scalars(), route);
}

void mlp_roles(Places places) {
  const auto is_wanted = [](int roles) { return has(roles, kWanted); };
  if (std::ranges::none_of(places.inputs, is_wanted)) return;
  places.items[0] |= kCarries;
  if (!has(places.items[0], kSeeded)) return;
  for (int& sum : places.items.subspan(1)) sum |= kRead;
  const std::span parameters = places.inputs.subspan(1);
  places.inputs[0] |= is_wanted(parameters[0] | parameters[1]) ? kRead : kMeasured;
  for (std::size_t at = 0; at < parameters.size(); ++at) {
    if (at % kTensorsPerLayer < 2)
      parameters[at] |= at >= kTensorsPerLayer || is_wanted(places.inputs[0]) ? kRead : kMeasured;
  }
  for (int& each : places.inputs) each |= is_wanted(each) ? kAnswered : 0;
}

Tensors mlp_going_back(Arguments& arguments) {
  const Given given(arguments);
  const Tensor grad = given.seeds[0].value(), x = given.inputs[0].value();
  MaybeTensors parameters(given.inputs.begin() + 1, given.inputs.end());
  for (std::size_t at = 0; at < parameters.size(); ++at) {
    // Of a bias it matters only that there is one.
    if (MaybeTensor& each = parameters[at]; each || given.answered[1 + at] != 0)
      each = on_device(each.value_or(grad), grad);
  }
  arguments.next<Int>();
  const bool wide = arguments.next<bool>() && arguments.from_end(kGivesWideProducts) != 0;
  Tensors results = mlp_backward(grad, those_there(given.items), on_device(x, grad), parameters,
                                 arguments.next<Sizes>(), arguments.scalars(), arguments.forced_route(), given.answered,
                                 wide, arguments.from_end(kSpends) != 0);
  if (given.answered[0] != 0) lay_out_like(x, given.answered[1] != 0, results[0]);
  return results;
}

constexpr CallRow kRows[] = {
    {"layout", layout},
    {"note layouts", note_layouts},
    {"read layouts", read_layouts},
    {"accumulate", accumulate},
    {"chain forward", chain_forward},
    {"chain backward", chain_backward},
    {"casts forward", casts_forward},
    {"casts backward", casts_backward},
    {"linears forward", linears_forward},
    {"linears backward", linears_backward},
    {"mlp forward", mlp_forward},
    {"mlp backward", mlp_going_back},
};

}  // namespace

const CallRow* span_row(std::string_view name) {
  const auto* found = std::ranges::find(kRows, name, &CallRow::name);
  return found == std::end(kRows) ? nullptr : found;
}

void add_roles(const Node& call, std::span<int> roles) {
  const Places places{roles.first(call.inputs.size()), roles.subspan(call.inputs.size())};
  (call.name == "call mlp" ? mlp_roles : call.name == "call linears" ? linears_roles : casts_roles)(places);
}

}  // namespace epifuse::binding
