// The 16-bit formats, and conversion to and from float. The host's versions have no branches, so loops vectorise.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/activations/compiler.hpp"

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace epifuse {

enum class Half : std::uint16_t {};
enum class BFloat : std::uint16_t {};

EPIFUSE_INLINE float widen(float x) { return x; }

EPIFUSE_INLINE float widen(BFloat x) {
#if defined(__CUDA_ARCH__)
  return __uint_as_float(static_cast<std::uint32_t>(x) << 16);
#else
  return std::bit_cast<float>(static_cast<std::uint32_t>(x) << 16);
#endif
}

EPIFUSE_INLINE float widen(Half x) {
#if defined(__CUDA_ARCH__)
  return __half2float(__ushort_as_half(static_cast<std::uint16_t>(x)));
#else
  const auto bits = static_cast<std::uint32_t>(x);
  const std::uint32_t size = bits & 0x7fffU;
  const float subnormal = static_cast<float>(static_cast<std::int32_t>(size)) * 0x1p-24F;
  const std::uint32_t normal = (size << 13) + ((size >= 0x7c00U ? 224U : 112U) << 23);
  const std::uint32_t magnitude = size < 0x400U ? std::bit_cast<std::uint32_t>(subnormal) : normal;
  return std::bit_cast<float>(magnitude | (bits & 0x8000U) << 16);
#endif
}

// The high half of the result is the float of these bits as a bfloat16, unless that float is a NaN.
constexpr std::uint32_t round_to_high_half(std::uint32_t bits) { return bits + 0x7fffU + (bits >> 16 & 1U); }

// Rounds to nearest, ties to even.
template <class T>
EPIFUSE_INLINE T narrow(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else if constexpr (std::is_same_v<T, BFloat>) {
#if defined(__CUDA_ARCH__)
    return T{__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
    return static_cast<T>((x != x ? 0x7fc00000U : round_to_high_half(std::bit_cast<std::uint32_t>(x))) >> 16);
#endif
  } else {
#if defined(__CUDA_ARCH__)
    return T{__half_as_ushort(__float2half_rn(x))};
#else
    const auto bits = std::bit_cast<std::uint32_t>(x);
    const std::uint32_t size = bits & 0x7fffffffU;
    // The last place of 0.5 is worth 2^-24, so the adder does a subnormal's rounding.
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + 0.5F) & 0x7ffU;
    const std::uint32_t normal = (size - (112U << 23) + 0xfffU + (size >> 13 & 1U)) >> 13;
    const std::uint32_t beyond = size > 0x7f800000U ? 0x7e00U : 0x7c00U;
    const std::uint32_t finite = size < (113U << 23) ? subnormal : normal;
    return static_cast<T>((size >= (143U << 23) ? beyond : finite) | (bits >> 16 & 0x8000U));
#endif
  }
}

template <class T>
EPIFUSE_INLINE float round_to(float x) {
  return widen(narrow<T>(x));
}

}  // namespace epifuse
