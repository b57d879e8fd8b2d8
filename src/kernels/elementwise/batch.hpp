// One eager operator on a batch of elements, on the CPU. For 16-bit dtypes the conversions are most of the cost.
#pragma once

#include <cstring>

#include "kernels/activations/number.hpp"
#include "kernels/activations/vectorised.hpp"

#if defined(EPIFUSE_X86)
#include <immintrin.h>
#endif

namespace epifuse::cpu {

inline constexpr int kBatch = 128;

// x <= 0, on the 16 bits as they are: a sign bit with no NaN after it, or zero.
template <class T>
bool is_at_most_zero(T x) {
  constexpr std::uint16_t kInfinity = std::is_same_v<T, Half> ? 0x7c00 : 0x7f80;
  const auto bits = static_cast<std::uint16_t>(x);
  return (bits == 0) | (static_cast<std::uint16_t>(bits ^ 0x8000U) <= kInfinity);
}

#if defined(EPIFUSE_X86)
__attribute__((target("f16c"))) inline void widen_with_f16c(const Half* from, float* to) {
  for (int i = 0; i < kBatch; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
}

__attribute__((target("f16c"))) inline void narrow_with_f16c(const float* from, Half* to) {
  for (int i = 0; i < kBatch; i += 8) {
    const __m128i rounded = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), rounded);
  }
}
#endif

// to[i] = function(a[i], b[i]), rounded to T.
template <class T, class Function>
void combine(const T* __restrict a, const T* __restrict b, T* __restrict to, Function function) {
#if defined(EPIFUSE_X86)
  if constexpr (std::is_same_v<T, Half>) {
    if (best_instructions != Instructions::oldest) {
      float left[kBatch];
      float right[kBatch];
      widen_with_f16c(a, left);
      widen_with_f16c(b, right);
      for (int i = 0; i < kBatch; ++i) left[i] = function(left[i], right[i]);
      return narrow_with_f16c(left, to);
    }
  }
#endif
  for (int i = 0; i < kBatch; ++i) to[i] = narrow<T>(function(widen(a[i]), widen(b[i])));
}

// Two elements to a word, so that no lane has to move. A NaN made from bfloat16 values has no low bits, so rounding
// leaves it a NaN with no test.
template <class Function>
void combine(const BFloat* __restrict a, const BFloat* __restrict b, BFloat* __restrict to, Function function) {
  constexpr std::uint32_t kHigh = 0xffff0000U;
  const auto rounded = [&](std::uint32_t left, std::uint32_t right) {
    return round_to_high_half(
        std::bit_cast<std::uint32_t>(function(std::bit_cast<float>(left), std::bit_cast<float>(right))));
  };
  for (int i = 0; i < kBatch; i += 2) {
    std::uint32_t left = 0;
    std::uint32_t right = 0;
    std::memcpy(&left, a + i, sizeof(left));
    std::memcpy(&right, b + i, sizeof(right));
    const std::uint32_t both = rounded(left << 16, right << 16) >> 16 | (rounded(left & kHigh, right & kHigh) & kHigh);
    std::memcpy(to + i, &both, sizeof(both));
  }
}

}  // namespace epifuse::cpu
