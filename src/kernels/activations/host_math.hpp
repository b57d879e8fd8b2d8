// Float functions with no branch and no call, so that any compiler vectorises them, on any system. Each is within two
// ulps. The polynomials are minimax fits.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace epifuse::host {

// c + x * (the rest).
template <class T, class... Rest>
inline T polynomial([[maybe_unused]] T x, T c, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return c;
  } else {
    return polynomial(x, rest...) * x + c;
  }
}

inline float exp(float x) {
  constexpr float kToInteger = 0x1.8p23F, kLog2E = 1.44269504F, kLn2High = 0.693359375F, kLn2Low = -2.12194440e-4F;
  const float bounded = x < -104.F ? -104.F : x > 89.F ? 89.F : x;
  const float shifted = bounded * kLog2E + kToInteger, n = shifted - kToInteger;
  const float r = bounded - n * kLn2High - n * kLn2Low;
  const float near_one =
      polynomial(r, 0.5F, 0.166665194F, 0.0416662084F, 0.00836884099F, 0.00139503677F) * (r * r) + r + 1.F;
  // 2^n in two factors, since it may be subnormal or overflow.
  const std::uint32_t biased = std::bit_cast<std::uint32_t>(shifted) - std::bit_cast<std::uint32_t>(kToInteger) + 254U;
  return near_one * std::bit_cast<float>(biased / 2 << 23) * std::bit_cast<float>((biased - biased / 2) << 23);
}

inline float tanh(float x) {
  const float size = std::fabs(x), s = x * x;
  const float small =
      polynomial(s, -0.333332851F, 0.133315152F, -0.0537451446F, 0.0206552184F, -0.00572162989F) * s * size + size;
  const float large = 1.F - 2.F / (exp(2.F * size) + 1.F);
  return std::copysign(size < 0.625F ? small : large, x);
}

inline float erf(float x) {
  const float size = std::fabs(x), t = size > 4.F ? 4.F : size;
  const float small =
      polynomial(t * t, 0.128379152F, -0.376125082F, 0.112819549F, -0.0267712835F, 0.00499960141F, -0.000602180625F) *
          t +
      t;
  const float log_of_rest = polynomial(t, -0.128652164F, -0.635135904F, -0.106263161F, 0.0237853602F, -0.00365377058F,
                                       0.000325654373F, -1.15224638e-05F) *
                                t -
                            t;
  const float large = 1.F - exp(log_of_rest);
  return std::copysign(t < 0.92F ? small : large, x);
}

inline float atan(float x) {
  const float size = std::fabs(x), reciprocal = 1.F / size, t = size > 1.F ? reciprocal : size, s = t * t;
  const float angle = polynomial(s, -0.333331709F, 0.199942195F, -0.142148284F, 0.106812383F, -0.0758525046F,
                                 0.0436065914F, -0.0166127551F, 0.00298226244F) *
                          s * t +
                      t;
  return std::copysign(size > 1.F ? 1.57079633F - angle : angle, x);
}

inline constexpr float kLargestAngle = 1e9F;

// The sine of x + half_turns * pi, for an angle up to kLargestAngle.
inline float sine(float x, double half_turns) {
  constexpr double kToInteger = 0x1.8p52, kPiHigh = 0x1.921fb8p1, kPiLow = -0x1.5dde973dcb3b4p-22;
  const double shifted = x * (1 / (kPiHigh + kPiLow)) + half_turns + kToInteger,
               turns = shifted - kToInteger - half_turns;
  const double r = x - turns * kPiHigh - turns * kPiLow, s = r * r;
  const auto value = static_cast<float>(
      polynomial(s, -0.166666666, 0.00833333133, -0.00019840895, 2.75266595e-06, -2.39099127e-08) * s * r + r);
  const auto is_odd = static_cast<std::uint32_t>(std::bit_cast<std::uint64_t>(shifted) & 1U);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) ^ is_odd << 31);
}

}  // namespace epifuse::host
