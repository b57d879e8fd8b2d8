// Attention in a span: the kernel that scaled_dot_product_attention would choose, and that one's backward.
// python/epifuse/_program/attention.py has watched PyTorch call it, and checked its schema.
//
// The items are the result and its log-sum-exp, then with dropout the generator's state in two, and then for a boolean
// mask the one that is added.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>

#include "torch/derivatives.hpp"
#include "torch/eager.hpp"
#include "torch/tensors.hpp"

namespace epifuse::binding {
namespace {

using namespace program;
using eager::dispatch;

enum Backend : std::uint8_t { kFlash = 1, kEfficient, kCudnn };  // as PyTorch numbers them
constexpr std::size_t kMask = 3;                                 // among the inputs

struct Options {
  explicit Options(Arguments& arguments)
      : backend(arguments.next<Int>()),
        is_causal(arguments.next<bool>()),
        has_groups(arguments.next<bool>()),
        dropout(arguments.next<double>()),
        left_out(arguments.next<double>()),
        scale(arguments.next<MaybeDouble>()) {}

  Int backend;
  bool is_causal, has_groups;
  double dropout, left_out;  // the second is added where a boolean mask is false
  MaybeDouble scale;
};

// It depends on settings, on the lengths, and on whether there will be a backward.
Int backend_for(const Tensors& qkv, const MaybeTensor& mask, const Options& options) {
  struct WithGradients {
    WithGradients() { aoti_torch_grad_mode_set_enabled(true); }
    ~WithGradients() { aoti_torch_grad_mode_set_enabled(false); }
    WithGradients(const WithGradients&) = delete;
    WithGradients& operator=(const WithGradients&) = delete;
  };
  const Tensor query = eager::wanting_gradient(qkv[0]);
  const WithGradients mode;
  return dispatch<Int>("aten::_fused_sdp_choice", "", query, qkv[1], qkv[2], mask, options.dropout, options.is_causal,
                       options.scale, options.has_groups);
}

Tensor filled(const Tensor& like, eager::Sizes shape, double value) {
  return torch::stable::fill_(torch::stable::new_empty(like, shape), value);
}

// The efficient kernel needs aligned rows, and every axis.
MaybeTensor for_backend(const Options& options, MaybeTensor mask, const Tensor& query, const Tensor& key) {
  constexpr Int kAlignment = 8;
  if (!mask || options.backend != kEfficient) return mask;
  const auto given = mask->strides();
  if (given.back() != 1 || std::any_of(given.begin(), given.end() - 1, [](Int each) { return each % kAlignment; })) {
    Sizes padded(mask->sizes().begin(), mask->sizes().end());
    padded.back() += kAlignment - padded.back() % kAlignment;
    const Tensor zeros = filled(*mask, padded, 0);
    Tensor part = eager::restrided(zeros, mask->sizes(), zeros.strides(), 0);
    mask = torch::stable::copy_(part, *mask);
  }
  return dispatch("aten::expand", "", *mask, Sizes{query.size(0), query.size(1), query.size(2), key.size(2)}, false);
}

// The result, its log-sum-exp, and the generator's state.
Tensors attend(const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& mask, const Options& options) {
  const auto& [backend, is_causal, has_groups, dropout, left_out, scale] = options;
  if (q.is_cpu()) {
    auto [out, sums] = dispatch<std::tuple<Tensor, Tensor>>("aten::_scaled_dot_product_flash_attention_for_cpu", "", q,
                                                            k, v, dropout, is_causal, mask, scale);
    return {out, sums};
  }
  if (backend == kEfficient) {
    auto [out, sums, seed, offset] = dispatch<std::tuple<Tensor, Tensor, Tensor, Tensor>>(
        "aten::_scaled_dot_product_efficient_attention", "", q, k, v, mask, true, dropout, is_causal, scale);
    return {out, sums, seed, offset};
  }
  // The stable ABI's dispatcher misreads results of mixed types, which these two have.
  std::array<AtenTensorHandle, 7> made{};
  AtenTensorHandle added = mask ? mask->get() : nullptr;
  std::array<Int, 2> lengths{};
  double factor = scale.value_or(0);
  const auto run = [&](auto* kernel, auto... more) {
    TORCH_ERROR_CODE_CHECK(kernel(q.get(), k.get(), v.get(), more..., options.dropout, options.is_causal, 0,
                                  options.scale ? &factor : nullptr, &made[0], &made[1], &made[2], &made[3],
                                  &lengths[0], &lengths[1], &made[4], &made[5], &made[6]));
  };
  if (backend == kFlash) {
    static const auto flash = cuda_shim<decltype(aoti_torch_cuda__scaled_dot_product_flash_attention)>(
        "aoti_torch_cuda__scaled_dot_product_flash_attention");
    run(flash);
  } else {
    static const auto cudnn = cuda_shim<decltype(aoti_torch_cuda__scaled_dot_product_cudnn_attention)>(
        "aoti_torch_cuda__scaled_dot_product_cudnn_attention");
    run(cudnn, mask ? &added : nullptr, 1);
  }
  const Tensors all(made.begin(), made.end());
  return {all[0], all[1], all[4], all[backend == kFlash ? 4 : 5]};  // whose second is never written, or read
}

Tensors attention_forward(Arguments& arguments) {
  arguments.next<Sizes>();
  const Tensors qkv = arguments.next_few<Tensor>(3);
  auto mask = arguments.next<MaybeTensor>();
  const Options options(arguments);
  require(backend_for(qkv, mask, options) == options.backend, "attention takes another kernel now");
  const bool is_boolean = mask && mask->scalar_type() == ScalarType::Bool;
  if (is_boolean)
    mask = dispatch("aten::where", "self", *mask, filled(qkv[0], {}, 0), filled(qkv[0], {}, options.left_out));
  Tensors items = attend(qkv[0], qkv[1], qkv[2], for_backend(options, mask, qkv[0], qkv[1]), options);
  if (options.dropout == 0) items.erase(items.begin() + 2, items.end());
  if (is_boolean) items.push_back(*mask);
  for (Tensor& each : items) each = eager::alias(each);  // of what may be a view
  return items;
}

void attention_roles(Places places) {
  places.items[0] |= kCarries;
  if (!has(places.items[0], kSeeded)) return;
  for (int& each : places.items) each |= kRead;
  for (int& each : places.inputs.first(kMask)) each |= kRead | (has(each, kWanted) ? kAnswered : 0);
  if (places.items.size() % 2 == 0) places.inputs[kMask] |= kRead;
}

Tensors attention_backward(Arguments& arguments) {
  const Given given(arguments);
  const Options options(arguments);
  const auto& [backend, is_causal, has_groups, dropout, left_out, scale] = options;
  const Tensors qkv = those_there(given.inputs), items = those_there(given.items);
  const Tensor grad = given.seeds[0].value(), absent;
  const Tensor &q = qkv[0], &k = qkv[1], &v = qkv[2], &out = items[0], &sums = items[1];
  const MaybeTensor mask = for_backend(options, items.size() % 2 == 0 ? given.inputs[kMask] : items.back(), q, k);
  const Tensor seed = dropout == 0 ? torch::stable::new_empty(q, {}, ScalarType::Long) : items[2];
  const Tensor& offset = dropout == 0 ? seed : items[3];
  using Results = std::tuple<Tensor, Tensor, Tensor>;
  Tensors all(3, absent);
  auto gradients = std::tie(all[0], all[1], all[2]);
  if (q.is_cpu()) {
    gradients = dispatch<Results>("aten::_scaled_dot_product_flash_attention_for_cpu_backward", "", grad, q, k, v, out,
                                  sums, dropout, is_causal, mask, scale);
  } else if (backend == kFlash) {
    gradients = dispatch<Results>("aten::_scaled_dot_product_flash_attention_backward", "", grad, q, k, v, out, sums,
                                  absent, absent, q.size(2), k.size(2), dropout, is_causal, seed, offset, scale);
  } else if (backend == kCudnn) {
    gradients = dispatch<Results>("aten::_scaled_dot_product_cudnn_attention_backward", "", grad, q, k, v, out, sums,
                                  seed, offset, mask.value_or(absent), absent, absent, q.size(2), k.size(2), dropout,
                                  is_causal, scale);
  } else {
    static constexpr std::array kAllButMask = {true, true, true, false};
    std::tie(all[0], all[1], all[2], std::ignore) = dispatch<std::tuple<Tensor, Tensor, Tensor, Tensor>>(
        "aten::_scaled_dot_product_efficient_attention_backward", "", grad, q, k, v, mask.value_or(absent), out, sums,
        seed, offset, dropout, torch::headeronly::HeaderOnlyArrayRef<bool>(kAllButMask), is_causal, scale);
  }
  Tensors answers;
  for (std::size_t at = 0; at < kMask; ++at) {
    if (given.answered[at] != 0) answers.push_back(eager::alias(all[at]));
  }
  return answers;
}

}  // namespace

const Differentiable kAttention{"attention", attention_forward, attention_roles, attention_backward};

}  // namespace epifuse::binding
