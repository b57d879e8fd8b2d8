// Every pointwise operator, once. A row's formula is compiled here for the CPU, and is the text that NVRTC gets.
//
// Operands come rounded to the result's type, T is float or double, and the result is rounded once. Nothing is
// contracted, so a formula spells out the fused multiply-adds of PyTorch's CUDA kernel. Truth is 0 or 1.
#pragma once

#include <array>
#include <cmath>
#include <string_view>

// The name; its operands; how many of them, from the first, have a say in the result's layout; and the formula.
#define EPIFUSE_POINTWISE(ROW)                                                                                        \
  ROW(add, 2, 2, a + b)                                                                                               \
  ROW(sub, 2, 2, a - b)                                                                                               \
  ROW(mul, 2, 2, (a * b))                                                                                             \
  ROW(div, 2, 2, a / b)                                                                                               \
  ROW(add_scaled, 3, 2, fma(c, b, a))                                                                                 \
  ROW(addcmul, 3, 3, fma(b, c, a))                                                                                    \
  ROW(neg, 1, 1, -a)                                                                                                  \
  ROW(abs, 1, 1, fabs(a))                                                                                             \
  ROW(square, 1, 1, (a * a))                                                                                          \
  ROW(reciprocal, 1, 1, T(1) / a)                                                                                     \
  ROW(sqrt, 1, 1, sqrt(a))                                                                                            \
  ROW(rsqrt, 1, 1, rsqrt(a))                                                                                          \
  ROW(pow, 2, 1, pow(a, b))                                                                                           \
  ROW(exp, 1, 1, exp(a))                                                                                              \
  ROW(expm1, 1, 1, expm1(a))                                                                                          \
  ROW(log, 1, 1, log(a))                                                                                              \
  ROW(log1p, 1, 1, log1p(a))                                                                                          \
  ROW(sin, 1, 1, sin(a))                                                                                              \
  ROW(cos, 1, 1, cos(a))                                                                                              \
  ROW(tanh, 1, 1, tanh(a))                                                                                            \
  ROW(atan, 1, 1, atan(a))                                                                                            \
  ROW(erf, 1, 1, erf(a))                                                                                              \
  ROW(sigmoid, 1, 1, T(1) / (T(1) + exp(-a)))                                                                         \
  ROW(silu, 1, 1, a / (T(1) + exp(-a)))                                                                               \
  ROW(gelu, 1, 1, (a * T(0.5)) * (T(1) + erf(a * T(0.70710678118654752))))                                            \
  ROW(gelu_tanh, 1, 1, (T(0.5) * a) * (T(1) + tanh(T(0.7978845608028654) * fma(T(0.044715), (a * a * a), a))))        \
  ROW(mish, 1, 1, (a * tanh(log1p(exp(a)))))                                                                          \
  ROW(relu, 1, 1, a != a ? a : fmax(a, T(0)))                                                                         \
  ROW(leaky_relu, 2, 1, a > 0 ? a : (a * b))                                                                          \
  ROW(elu, 2, 1, a > 0 ? a : expm1(a) * b)                                                                            \
  ROW(softplus, 3, 1, (a * b) > c ? a : log1p(exp((a * b))) / b)                                                      \
  ROW(hardsigmoid, 1, 1, a != a ? a : fmin(fmax(a + T(3), T(0)), T(6)) * T(1.F / 6.F))                                \
  ROW(hardswish, 1, 1, (a * fmin(fmax(a + T(3), T(0)), T(6))) * T(1.F / 6.F))                                         \
  ROW(logaddexp, 2, 2, a == b && a - a != 0 ? a : fmax(a, b) + log1p(exp(-fabs(a - b))))                              \
  ROW(maximum, 2, 2, a != a ? a : b != b ? b : fmax(a, b))                                                            \
  ROW(minimum, 2, 2, a != a ? a : b != b ? b : fmin(a, b))                                                            \
  ROW(clamp_min, 2, 1, a != a ? a : fmax(a, b))                                                                       \
  ROW(clamp_max, 2, 1, a != a ? a : fmin(a, b))                                                                       \
  ROW(lt, 2, 2, T(a < b))                                                                                             \
  ROW(le, 2, 2, T(a <= b))                                                                                            \
  ROW(gt, 2, 2, T(a > b))                                                                                             \
  ROW(ge, 2, 2, T(a >= b))                                                                                            \
  ROW(eq, 2, 2, T(a == b))                                                                                            \
  ROW(ne, 2, 2, T(a != b))                                                                                            \
  ROW(where, 3, 3, a != 0 ? b : c)

namespace epifuse::program {

namespace formulas {

using std::atan, std::cos, std::erf, std::exp, std::expm1, std::fabs, std::fma, std::fmax, std::fmin, std::log,
    std::log1p, std::pow, std::sin, std::sqrt, std::tanh;

template <class T>
T rsqrt(T x) {
  return 1 / sqrt(x);
}

#define EPIFUSE_FORMULA(name, operands, shaping, ...)                  \
  template <class T>                                                   \
  T name##_of(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) { \
    return __VA_ARGS__;                                                \
  }
EPIFUSE_POINTWISE(EPIFUSE_FORMULA)

}  // namespace formulas

struct Row {
  std::string_view name;
  int operands, shaping;
  std::string_view formula;
  float (*in_float)(float, float, float);
  double (*in_double)(double, double, double);

  // Whether it is worth a launch not to work it out again for every row that it is broadcast to.
  [[nodiscard]] constexpr bool is_costly() const {
    for (const std::string_view part : {"/ ", "sqrt", "pow", "exp", "log", "sin", "cos", "tan", "erf"}) {
      if (formula.find(part) != std::string_view::npos) return true;
    }
    return false;
  }
};

#define EPIFUSE_ROW(name, operands, shaping, ...) \
  Row{#name, operands, shaping, #__VA_ARGS__, formulas::name##_of<float>, formulas::name##_of<double>},
inline constexpr std::array kRows = {EPIFUSE_POINTWISE(EPIFUSE_ROW)};

// Or -1.
constexpr int row_named(std::string_view name) {
  for (int row = 0; row < static_cast<int>(kRows.size()); ++row) {
    if (kRows[row].name == name) return row;
  }
  return -1;
}

}  // namespace epifuse::program
