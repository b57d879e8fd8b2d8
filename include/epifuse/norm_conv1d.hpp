// A norm over channels, then a depthwise convolution along time, on [B, T, C]. GPU only.
#pragma once

#include "epifuse/context.hpp"
#include "epifuse/view.hpp"

namespace epifuse {

enum class Norm : std::uint8_t { none, layer, rms };

// weight is [C, k] with k odd and at most 31; the rest are [C] and may be left out. Each has any computing dtype.
struct NormConv1dParameters {
  View weight{}, bias{};
  View norm_weight{}, norm_bias{};
};

// x has contiguous channels, and out's dtype or float32. The convolution's operands are rounded to out's dtype.
// With a norm, `statistics` is a dense float32 [B, T, 2] that gets each row's mean and reciprocal deviation.
struct NormConv1d {
  View x{};
  NormConv1dParameters parameters{};
  View out{}, statistics{};
  Norm norm = Norm::none;
  float eps = 1e-5F;
};

// Reads the statistics that `forward` wrote, and ignores its `out`. Each of `grads` may be left out.
// `grad_residual`, if set, is added to grad_x: it is what reaches x round a residual branch.
struct NormConv1dBackward {
  NormConv1d forward{};
  View grad_out{}, grad_residual{};
  View grad_x{};
  NormConv1dParameters grads{};
};

EPIFUSE_API Support query(const NormConv1d& call, const Context& context);
EPIFUSE_API Status run(const NormConv1d& call, const Context& context);
EPIFUSE_API Support query(const NormConv1dBackward& call, const Context& context);
EPIFUSE_API Status run(const NormConv1dBackward& call, const Context& context);

}  // namespace epifuse
