// The sinusoidal embedding of diffusion models, on a GPU or the CPU.
#pragma once

#include "epifuse/context.hpp"
#include "epifuse/view.hpp"

namespace epifuse {

// t is [B] of any dtype; out is [B, dim] and gets [sin | cos], with a last column of zeros if dim is odd.
struct TimestepEmbedding {
  View t{}, out{};
  bool flip_sin_to_cos = false;
  double downscale_freq_shift = 1;
  double scale = 1;
  double max_period = 10000;
};

EPIFUSE_API Support query(const TimestepEmbedding& call, const Context& context);
EPIFUSE_API Status run(const TimestepEmbedding& call, const Context& context);

}  // namespace epifuse
