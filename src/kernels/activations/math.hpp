// The cheapest float functions that still give eager's bits once the result is rounded to T.
//
// A 16-bit activation has 65,536 inputs, so each shortcut here is proved by trying them all: run `epifuse verify`
// after any change.
#pragma once

#include <cmath>

#include "kernels/activations/host_math.hpp"
#include "kernels/activations/number.hpp"

#if defined(__CUDA_ARCH__)
#define EPIFUSE_PRECISE(name) ::name##f
#else
#define EPIFUSE_PRECISE(name) host::name
#endif

namespace epifuse {

// A product that is rounded before anything is added to it. The host build turns contraction off instead.
EPIFUSE_INLINE float product(float a, float b) {
#if defined(__CUDA_ARCH__)
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// ln(1 + x) for x in [0, 1]: x + x^2 p(x), with p fitted for least relative error.
EPIFUSE_INLINE float log1p_polynomial(float x) {
  float p = -0.0033184648F;
  p = p * x + 0.020204552F;
  p = p * x - 0.057664383F;
  p = p * x + 0.106805496F;
  p = p * x - 0.15355393F;
  p = p * x + 0.196954F;
  p = p * x - 0.24958587F;
  p = p * x + 0.33330512F;
  p = p * x - 0.4999993F;
  return p * x * x + x;
}

template <class T>
struct Math {
  static EPIFUSE_INLINE float exp(float x) { return EPIFUSE_PRECISE(exp)(x); }
  // Both for b >= 1. `ratio` may count on a and b being values of T.
  static EPIFUSE_INLINE float divide(float a, float b) { return a / b; }
  static EPIFUSE_INLINE float ratio(float a, float b) { return a / b; }
  // For a caller that adds 1 to it.
  static EPIFUSE_INLINE float tanh_near_one(float x) { return EPIFUSE_PRECISE(tanh)(x); }
  static EPIFUSE_INLINE float atan(float x) { return EPIFUSE_PRECISE(atan)(x); }
  // For x in [0, 1].
  static EPIFUSE_INLINE float log1p(float x) {
#if defined(__CUDA_ARCH__)
    return log1pf(x);
#else
    return log1p_polynomial(x);
#endif
  }
};

#if defined(__CUDA_ARCH__)
__device__ __forceinline__ float rough_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rough_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <>
struct Math<BFloat> {
  static constexpr float kLog2E = 1.4426950408889634F;

  static __device__ __forceinline__ float exp(float x) { return rough_exp2(x * kLog2E); }
  // The quarters keep the reciprocal of a huge b from being flushed to zero.
  static __device__ __forceinline__ float divide(float a, float b) { return 0.25F * a * rough_reciprocal(0.25F * b); }
  static __device__ __forceinline__ float ratio(float a, float b) { return divide(a, b); }
  static __device__ __forceinline__ float tanh_near_one(float x) {
    return copysignf(fmaf(-2.F, rough_reciprocal(rough_exp2(fabsf(x) * (2 * kLog2E)) + 1.F), 1.F), x);
  }
  // Half the instructions of atanf. The polynomial is not the most accurate of its degree: a linear program chose it to
  // round as atanf does on every bfloat16, with 4e-6 to spare.
  static __device__ __forceinline__ float atan(float x) {
    const float size = fabsf(x), t = fminf(size, rough_reciprocal(size)), s = t * t;
    const float angle = t * ((((0.016956089F * s - 0.07966677F) * s + 0.17859259F) * s - 0.33056828F) * s + 0.9999433F);
    return copysignf(size > 1.F ? 1.57079633F - angle : angle, x);
  }
  static __device__ __forceinline__ float log1p(float x) { return log1p_polynomial(x); }
};

template <>
struct Math<Half> {
  static __device__ __forceinline__ float exp(float x) { return expf(x); }
  // One Newton step, which an infinite operand would turn into NaN.
  static __device__ __forceinline__ float divide(float a, float b) {
    const float reciprocal = rough_reciprocal(b), rough = a * reciprocal;
    const float refined = fmaf(-fmaf(b, rough, -a), reciprocal, rough);
    return refined == refined ? refined : rough;
  }
  static __device__ __forceinline__ float ratio(float a, float b) { return a * rough_reciprocal(b); }
  static __device__ __forceinline__ float tanh_near_one(float x) { return tanhf(x); }
  static __device__ __forceinline__ float atan(float x) { return atanf(x); }
  static __device__ __forceinline__ float log1p(float x) { return log1p_polynomial(x); }
};
#endif

// For results that need only be close: good to a few float32 ulps, and zero where a quotient is below 2^-126 of a.
struct RoughMath : Math<BFloat> {
  static float atan(float x) = delete;  // that of bfloat16 is too rough
#if defined(__CUDA_ARCH__)
  static __device__ __forceinline__ float divide(float a, float b) { return a * rough_reciprocal(b); }
#endif
};

template <class T>
using GradientMath = std::conditional_t<sizeof(T) == 2, RoughMath, Math<float>>;

template <class M>
EPIFUSE_INLINE float logistic(float x) {
  return M::divide(1.F, 1.F + M::exp(-x));
}

// ln(1 + e^x), as logaddexp(0, x) has it.
template <class M>
EPIFUSE_INLINE float softplus(float x) {
  return (x > 0.F ? x : 0.F) + M::log1p(M::exp(-fabsf(x)));
}

}  // namespace epifuse
