// What the GPU kernels are given.
#pragma once

#include <bit>

#include "kernels/elementwise/walk.hpp"

namespace epifuse::cuda {

// Division of numbers below 2^31 by a constant, as a multiply and a shift.
struct Divisor {
  std::uint32_t value, multiplier, shift;

  static Divisor of(std::int64_t by) {
    const auto value = static_cast<std::uint64_t>(by);
    const auto shift = static_cast<std::uint32_t>(std::bit_width(value - 1));
    const std::uint64_t multiplier = (((std::uint64_t{1} << shift) - value) << 32) / value + 1;
    return {static_cast<std::uint32_t>(value), static_cast<std::uint32_t>(multiplier), shift};
  }

#if defined(__CUDACC__)
  __device__ std::uint32_t quotient(std::uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
#endif
};

struct ElementwiseParameters {
  Walk walk;  // its innermost stride is that of a whole vector
  Divisor digits[Walk::kMaxAxes];
  std::int64_t steps[kSlots];
  std::int64_t whole_steps;  // every thread takes this many,
  std::uint32_t longer;      // and those with a digit below this take one more
  std::uint32_t threads;
  int step_axis;
  bool vector_biases;
  float* partial;
};

// An activation alone, on contiguous data.
struct FlatParameters {
  const void* x;
  void* out;
  unsigned size;
};

}  // namespace epifuse::cuda
