// Values of a tensor's dtype whose every operation rounds, as a chain of eager operators does.
// One<T> holds one. Two<T> holds a pair in one GPU register, where most operations cost the same for both.
#pragma once

#include "kernels/activations/math.hpp"

namespace epifuse {

template <class T>
struct One {
  using Element = T;
  using Math = epifuse::Math<T>;
  static constexpr int kLanes = 1;

  float value;

  static EPIFUSE_INLINE One all(float x) { return {round_to<T>(x)}; }
  static EPIFUSE_INLINE One from(const float* x) { return all(*x); }
  EPIFUSE_INLINE float operator[](int /*lane*/) const { return value; }

  friend EPIFUSE_INLINE One operator+(One a, One b) { return all(a.value + b.value); }
  friend EPIFUSE_INLINE One operator-(One a, One b) { return all(a.value - b.value); }
  friend EPIFUSE_INLINE One operator*(One a, One b) { return all(product(a.value, b.value)); }
  friend EPIFUSE_INLINE One abs(One a) { return {fabsf(a.value)}; }
};

#if defined(__CUDACC__)
template <class T>
struct Two {
  using Element = T;
  using Math = epifuse::Math<T>;
  using Packed = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
  static constexpr int kLanes = 2;

  std::uint32_t bits;

  static EPIFUSE_INLINE Two of(Packed x) { return {reinterpret_cast<const std::uint32_t&>(x)}; }
  static EPIFUSE_INLINE Two of(T low, T high) {
    return {static_cast<std::uint32_t>(low) | static_cast<std::uint32_t>(high) << 16};
  }
  static EPIFUSE_INLINE Two from(const float* x) {
    if constexpr (std::is_same_v<T, Half>) {
      return of(__floats2half2_rn(x[0], x[1]));
    } else {
      return of(__floats2bfloat162_rn(x[0], x[1]));
    }
  }
  static EPIFUSE_INLINE Two all(float x) { return of(narrow<T>(x), narrow<T>(x)); }

  EPIFUSE_INLINE Packed packed() const { return reinterpret_cast<const Packed&>(bits); }
  EPIFUSE_INLINE float operator[](int lane) const {
    if constexpr (std::is_same_v<T, Half>) {
      return lane == 0 ? __low2float(packed()) : __high2float(packed());
    } else {
      const std::uint32_t wide = lane == 0 ? bits << 16 : bits & 0xffff0000U;
      return reinterpret_cast<const float&>(wide);
    }
  }

  // The _rn forms are never fused into a multiply-add.
  friend EPIFUSE_INLINE Two operator+(Two a, Two b) { return of(__hadd2_rn(a.packed(), b.packed())); }
  friend EPIFUSE_INLINE Two operator-(Two a, Two b) { return of(__hsub2_rn(a.packed(), b.packed())); }
  friend EPIFUSE_INLINE Two operator*(Two a, Two b) { return of(__hmul2_rn(a.packed(), b.packed())); }
  friend EPIFUSE_INLINE Two abs(Two a) { return of(__habs2(a.packed())); }
};
#endif

// One eager operator: a float function of each lane, rounded once.
template <class F, class V, class... Rest>
EPIFUSE_INLINE V each(F function, V first, Rest... rest) {
  float results[V::kLanes];
  EPIFUSE_UNROLL
  for (int lane = 0; lane < V::kLanes; ++lane) results[lane] = function(first[lane], rest[lane]...);
  return V::from(results);
}

// A Python scalar stays a float: it is not rounded to the tensor's dtype.
template <class V>
EPIFUSE_INLINE V times(V a, float scalar) {
  return each([=](float x) { return product(x, scalar); }, a);
}

template <class V>
EPIFUSE_INLINE V minus(V a, float scalar) {
  return each([=](float x) { return x - scalar; }, a);
}

}  // namespace epifuse
