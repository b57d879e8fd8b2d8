// The products of a span. Their inputs are x and the parameters, and their sizes start with the route and whether the
// parameters are casts.
#include "torch/derivatives.hpp"
#include "torch/eager.hpp"
#include "torch/form.hpp"
#include "torch/linears.hpp"
#include "torch/product.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

using namespace program;

// A backward program's sizes end with these flags, counted from the end.
enum Flag : std::uint8_t { kGivesWideProducts = 1, kSpends };

// An operand of which a product's backward reads only the shape, on the device of `other`.
Tensor on_device(const Tensor& operand, const Tensor& other) {
  if (operand.is_cuda() || operand.is_cpu()) return operand;
  return eager::restrided(other, operand.sizes(), Sizes(operand.dim()), 0);
}

// Eager multiplies a strided batch in one product only if the weight needs a gradient, which a cast of ours lacks.
MaybeTensors parameters_for(const Tensor& x, const Sizes& wanted, Arguments& arguments) {
  MaybeTensors parameters = arguments.next_few<MaybeTensor>(wanted.size() - 1);
  const bool is_batched = Input(Call(x), x).is_batched;
  for (std::size_t at = 0; is_batched && at < parameters.size(); ++at) {
    if (MaybeTensor& each = parameters[at]; each && wanted[1 + at] != 0) each = eager::wanting_gradient(*each);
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

// `addmm`: one layer, on a matrix, whose weight and its gradient are stored transposed.
Tensors transposed_forward(Arguments& arguments) {
  arguments.next<Sizes>();
  const Tensors given = arguments.next_few<Tensor>(3);
  return {eager::linear(Call(given[0]), given[0], eager::transposed(given[1]), given[2])};
}

Tensors transposed_backward(Arguments& arguments) {
  const Given given(arguments);
  const Tensor grad = given.seeds[0].value(), x = on_device(given.inputs[0].value(), grad);
  const bool wide = arguments.next<bool>() && arguments.from_end(kGivesWideProducts) != 0;
  const Tensor weight = eager::transposed(on_device(given.inputs[1].value(), grad));
  Tensors results = multi_linear_backward({grad}, x, {weight}, {given.answered[0], 0, given.answered[2]}, wide);
  if (given.answered[0] != 0) lay_out_like(*given.inputs[0], true, results[0]);
  if (given.answered[1] != 0)
    results.insert(results.begin() + given.answered[0], eager::product(Call(x), eager::transposed(x), grad, wide));
  return results;
}

// After the result come the sums that its backward reads.
Tensors run_mlp(Arguments& arguments, const Sizes& wanted) {
  const auto x = arguments.next<Tensor>();
  const MaybeTensors parameters = parameters_for(x, wanted, arguments);
  const Int route = arguments.route();
  arguments.next<bool>();
  const auto forms = arguments.next<Sizes>();
  return mlp_saving(x, parameters, forms, arguments.next_few<double>(forms.size()), route);
}

Tensors mlp_forward(Arguments& arguments) { return run_mlp(arguments, arguments.next<Sizes>()); }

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

Tensors mlp_answers(Arguments& arguments, const Given& given) {
  const Tensor grad = given.seeds[0].value(), x = given.inputs[0].value();
  MaybeTensors parameters(given.inputs.begin() + 1, given.inputs.end());
  for (std::size_t at = 0; at < parameters.size(); ++at) {
    // Of a bias it matters only that there is one.
    if (MaybeTensor& each = parameters[at]; each || given.answered[1 + at] != 0)
      each = on_device(each.value_or(grad), grad);
  }
  arguments.next<Int>();
  const bool wide = arguments.next<bool>() && arguments.from_end(kGivesWideProducts) != 0;
  const auto forms = arguments.next<Sizes>();
  Tensors results = mlp_backward(grad, those_there(given.items), on_device(x, grad), parameters, forms,
                                 arguments.next_few<double>(forms.size()), arguments.forced_route(), given.answered,
                                 wide, arguments.from_end(kSpends) != 0);
  if (given.answered[0] != 0) lay_out_like(x, given.answered[1] != 0, results[0]);
  return results;
}

Tensors mlp_going_back(Arguments& arguments) { return mlp_answers(arguments, Given(arguments)); }

// Its x takes less time to make again than the memory is worth. So the inputs of that convolution follow its own, and
// the convolution's sizes come first.

Tensors mlp_after_forward(Arguments& arguments) {
  auto wanted = arguments.next<Sizes>();
  wanted.resize(wanted.size() - NormedConvolution::kInputs);
  [[maybe_unused]] const NormedConvolution source(arguments);
  return run_mlp(arguments, wanted);
}

void mlp_after_roles(Places places) {
  mlp_roles({places.inputs.first(places.inputs.size() - NormedConvolution::kInputs), places.items});
  if (!has(places.inputs[0], kRead)) return;
  places.inputs[0] &= ~kRead;
  for (int& each : places.inputs.last(NormedConvolution::kInputs)) each |= kRead;
}

Tensors mlp_after_backward(Arguments& arguments) {
  Given given(arguments);
  const NormedConvolution source(arguments);
  const std::size_t count = given.inputs.size() - NormedConvolution::kInputs;
  if (given.inputs[count]) given.inputs[0] = source.run(std::span(given.inputs).subspan(count))[0];
  given.inputs.resize(count);
  given.answered.resize(count);
  return mlp_answers(arguments, given);
}

// Two batches of matrices, with no sizes.
Tensors batches_forward(Arguments& arguments) {
  arguments.next<Sizes>();
  const Tensors given = arguments.next_few<Tensor>(2);
  return {eager::dispatch("aten::bmm", "", given[0], given[1])};
}

void batches_roles(Places places) {
  for (const std::size_t at : {0, 1}) {
    if (!has(places.inputs[at], kWanted)) continue;
    places.items[0] |= kCarries;
    if (!has(places.items[0], kSeeded)) continue;
    places.inputs[at] |= kAnswered;
    places.inputs[1 - at] |= kRead;
  }
}

Tensors batches_backward(Arguments& arguments) {
  const Given given(arguments);
  const Tensor grad = given.seeds[0].value();
  const auto other = [&](std::size_t at) { return eager::transposed(given.inputs[1 - at].value()); };
  Tensors answers;
  if (given.answered[0] != 0) answers.push_back(eager::dispatch("aten::bmm", "", grad, other(0)));
  if (given.answered[1] != 0) answers.push_back(eager::dispatch("aten::bmm", "", other(1), grad));
  return answers;
}

}  // namespace

const Differentiable kBatches{"batches", batches_forward, batches_roles, batches_backward};
const Differentiable kLinears{"linears", linears_forward, linears_roles, linears_backward};
const Differentiable kTransposed{"transposed layer", transposed_forward, linears_roles, transposed_backward};
const Differentiable kMlpAfterConvolution{"mlp after a convolution", mlp_after_forward, mlp_after_roles,
                                          mlp_after_backward};
const Differentiable kMlp{"mlp", mlp_forward, mlp_roles, mlp_going_back};

}  // namespace epifuse::binding
