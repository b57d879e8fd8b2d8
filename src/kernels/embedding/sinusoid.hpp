// One frequency of the timestep embedding, rounded step by step as diffusers' chain of float32 operators is.
#pragma once

#include "core/views.hpp"
#include "kernels/activations/math.hpp"

namespace epifuse {

struct Sinusoid {
  static constexpr int kBlock = 128;  // on a GPU

  Scalars t, out;
  std::int64_t rows, half, column_stride;
  std::int64_t sin_start, cos_start;
  bool odd;
  float decay, span, reciprocal_span, scale;

  [[nodiscard]] EPIFUSE_INLINE float frequency(std::int64_t index) const {
    const float exponent = product(decay, static_cast<float>(index));
#if defined(__CUDA_ARCH__)
    return expf(product(exponent, reciprocal_span));  // how PyTorch divides by a scalar on CUDA
#else
    return expf(exponent / span);
#endif
  }

  [[nodiscard]] EPIFUSE_INLINE float angle(float time, float frequency) const {
    return product(scale, product(time, frequency));
  }

  EPIFUSE_INLINE void write(std::int64_t row, std::int64_t column, float x) const {
    out.set(row, column * column_stride, x);
  }
};

}  // namespace epifuse
