#include "torch/derivatives.hpp"

#include <algorithm>
#include <map>

#include "torch/autocast.hpp"
#include "torch/eager.hpp"
#include "torch/runner.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

using namespace program;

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

// Dropout's mask, for a new tensor. It is drawn here only where it must follow another draw of the span's.
Tensors mask_forward(Arguments& arguments) {
  arguments.next<Sizes>();
  const auto shape = arguments.next<Sizes>();
  const auto type = arguments.next<bool>() ? ScalarType::Float : ScalarType::Half;  // only its size matters
  const Tensor x = torch::stable::new_empty(arguments.next<Tensor>(), shape, type);
  using Results = std::tuple<Tensor, Tensor>;
  return {std::get<1>(
      eager::dispatch<Results>("aten::native_dropout", "", x, arguments.next<double>(), std::optional(true)))};
}

// A chain's roles come from `derive`, by way of Python, which proves its kernels.
constexpr Differentiable kChain{"chain", chain_forward, nullptr, chain_backward};
constexpr Differentiable kCasts{"casts", casts_forward, casts_roles, casts_backward};
constexpr Differentiable kMask{"mask", mask_forward, [](Places) {}, nullptr};
constexpr std::array kDifferentiable = {
    &kChain,     &kCasts,       &kMask,      &kStatistics,       &kBatchNorm, &kEmbedding,           &kIndexSelect,
    &kGather,    &kIndex,       &kLinears,   &kTransposed,       &kMlp,       &kMlpAfterConvolution, &kBatches,
    &kAttention, &kConvolution, &kDepthwise, &kNormedConvolution};

}  // namespace

const CallRow* span_row(std::string_view name) {
  static const auto rows = [] {
    std::map<std::string, CallRow, std::less<>> all{{"layout", {.run = layout}},
                                                    {"note layouts", {.run = note_layouts}},
                                                    {"read layouts", {.run = read_layouts}},
                                                    {"accumulate", {.run = accumulate}}};
    for (const Differentiable* each : kDifferentiable) {
      all[std::string(each->name) + " forward"].run = each->forward;
      all[std::string(each->name) + " backward"].run = each->backward;
    }
    return all;
  }();
  const auto found = rows.find(name);
  return found == rows.end() ? nullptr : &found->second;
}

bool add_roles(const Node& call, std::span<int> roles) {
  const auto found = std::ranges::find(kDifferentiable, call.name.substr(kCallPrefix.size()), &Differentiable::name);
  require(found != kDifferentiable.end(), "%s has no derivative", call.name.c_str());
  if ((*found)->roles != nullptr) (*found)->roles({roles.first(call.inputs.size()), roles.subspan(call.inputs.size())});
  return (*found)->roles != nullptr;
}

}  // namespace epifuse::binding
