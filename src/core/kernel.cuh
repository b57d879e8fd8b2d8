// How a kernel is declared, so that the host, which nvcc does not compile, finds it by name: see driver/prebuilt.hpp.
// Each .cu file is compiled once for each element type that it serves, which is EPIFUSE_ELEMENT.
#pragma once

#include "kernels/activations/number.hpp"

// The body follows, and reads `p`. What comes after `Parameters` are attributes, such as its launch bounds.
#define EPIFUSE_KERNEL(name, variant, Parameters, ...) \
  extern "C" __global__ __VA_ARGS__ void epifuse_##name##_##variant(const __grid_constant__ Parameters p)

// Calls the macro for each variant that there may be.
#define EPIFUSE_VARIANTS_8(each) each(0) each(1) each(2) each(3) each(4) each(5) each(6) each(7)
#define EPIFUSE_VARIANTS_16(each) \
  EPIFUSE_VARIANTS_8(each) each(8) each(9) each(10) each(11) each(12) each(13) each(14) each(15)

namespace epifuse {

using Element = EPIFUSE_ELEMENT;

inline constexpr unsigned kAllLanes = 0xffffffffU;

}  // namespace epifuse
