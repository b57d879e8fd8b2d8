// Every pointwise operator, once. A row's formulas are compiled here for the CPU, and are the text that NVRTC gets.
//
// Operands come rounded to the result's type, T is float or double, and the result is rounded once. Nothing is
// contracted, so a formula spells out the fused multiply-adds of PyTorch's CUDA kernel. Truth is 0 or 1.
#pragma once

#include <array>
#include <cctype>
#include <cmath>
#include <cstdint>
#include <string_view>

// The name; its operands; how many of them, from the first, have a say in the result's layout; the formula; and the
// gradient of each operand that has one, given the result's, g. A formula may call those above it, as name_of.
// clang-format off
#define EPIFUSE_POINTWISE(ROW)                                                                                         \
  ROW(add, 2, 2, a + b, g, g)                                                                                          \
  ROW(sub, 2, 2, a - b, g, -g)                                                                                         \
  ROW(mul, 2, 2, a * b, g * b, g * a)                                                                                  \
  ROW(div, 2, 2, a / b, g / b, -g * (a / b / b))                                                                       \
  ROW(add_scaled, 3, 2, fma(c, b, a), g, g * c)                                                                        \
  ROW(addcmul, 3, 3, fma(b, c, a), g, g * c, g * b)                                                                    \
  ROW(dropped, 3, 1, a * b * c, g * b * c)                                                                             \
  ROW(neg, 1, 1, -a, -g)                                                                                               \
  ROW(abs, 1, 1, fabs(a), g * (T(a > 0) - T(a < 0)))                                                                   \
  ROW(square, 1, 1, a * a, g * (a + a))                                                                                \
  ROW(reciprocal, 1, 1, 1 / a, -g * square_of(1 / a))                                                                  \
  ROW(sqrt, 1, 1, sqrt(a), g / (2 * sqrt(a)))                                                                          \
  ROW(rsqrt, 1, 1, rsqrt(a), T(-0.5) * g * rsqrt(a) * square_of(rsqrt(a)))                                             \
  ROW(pow, 2, 1, pow(a, b), g * (b * pow(a, b - 1)))                                                                   \
  ROW(exp, 1, 1, exp(a), g * exp(a))                                                                                   \
  ROW(expm1, 1, 1, expm1(a), g * exp(a))                                                                               \
  ROW(log, 1, 1, log(a), g / a)                                                                                        \
  ROW(log1p, 1, 1, log1p(a), g / (1 + a))                                                                              \
  ROW(sin, 1, 1, sin(a), g * cos(a))                                                                                   \
  ROW(cos, 1, 1, cos(a), -g * sin(a))                                                                                  \
  ROW(tanh, 1, 1, tanh(a), g * (1 - square_of(tanh(a))))                                                               \
  ROW(atan, 1, 1, atan(a), g / (1 + a * a))                                                                            \
  ROW(erf, 1, 1, erf(a), g * T(1.1283791670955126) * exp(-a * a))                                                      \
  ROW(sigmoid, 1, 1, 1 / (1 + exp(-a)), g * sigmoid_of(a) * (1 - sigmoid_of(a)))                                       \
  /* The slope of b * sigmoid(a), where c is that of a. In this order, no product of b and c overflows before a 0. */  \
  ROW(gated_slope, 3, 3, sigmoid_of(a) + sigmoid_of(a) * (1 - sigmoid_of(a)) * b * c)                                  \
  ROW(silu, 1, 1, a / (1 + exp(-a)), g * gated_slope_of(a, a, T(1)))                                                   \
  ROW(gelu, 1, 1, (a * T(0.5)) * (1 + erf(a * T(0.70710678118654752))),                                                \
      g * (T(0.5) * (1 + erf(a * T(0.70710678118654752))) + a * T(0.3989422804014327) * exp(T(-0.5) * a * a)))         \
  ROW(gelu_tanh, 1, 1, (T(0.5) * a) * (1 + tanh(T(0.7978845608028654) * fma(T(0.044715), a * a * a, a))),              \
      g * gated_slope_of(a * fma(T(0.07135481627260025), a * a, T(1.5957691216057308)), a,                             \
                         fma(T(0.21406444881780076), a * a, T(1.5957691216057308))))                                   \
  ROW(mish, 1, 1, a * tanh(log1p(exp(a))),                                                                             \
      g * (tanh(log1p(exp(a))) + a * sigmoid_of(a) * (1 - square_of(tanh(log1p(exp(a)))))))                            \
  ROW(relu, 1, 1, a != a ? a : fmax(a, T(0)), a <= 0 ? 0 : g)                                                          \
  ROW(relu_keeping_zeros, 1, 1, a < 0 ? T(0) : a, a <= 0 ? 0 : g)                                                      \
  ROW(leaky_relu, 2, 1, a > 0 ? a : a * b, a > 0 ? g : g * b)                                                          \
  ROW(elu, 2, 1, a > 0 ? a : expm1(a) * b, a <= 0 ? g * b * exp(a) : g)                                                \
  ROW(softplus, 3, 1, a * b > c ? a : log1p(exp(a * b)) / b, a * b > c ? g : g * sigmoid_of(a * b))                    \
  ROW(hardsigmoid, 1, 1, a != a ? a : fmin(fmax(a + 3, T(0)), T(6)) * T(1.F / 6.F), fabs(a) < 3 ? g / 6 : 0)           \
  ROW(hardswish, 1, 1, (a * fmin(fmax(a + 3, T(0)), T(6))) * T(1.F / 6.F),                                             \
      a <= -3 ? 0 : a < 3 ? g * (a / 3 + T(0.5)) : g)                                                                  \
  ROW(logaddexp, 2, 2, a == b && a - a != 0 ? a : fmax(a, b) + log1p(exp(-fabs(a - b))),                               \
      g * sigmoid_of(a - b), g * sigmoid_of(b - a))                                                                    \
  ROW(maximum, 2, 2, a != a ? a : b != b ? b : fmax(a, b),                                                             \
      a == b ? g / 2 : a < b ? 0 : g, a == b ? g / 2 : a > b ? 0 : g)                                                  \
  ROW(minimum, 2, 2, a != a ? a : b != b ? b : fmin(a, b),                                                             \
      a == b ? g / 2 : a > b ? 0 : g, a == b ? g / 2 : a < b ? 0 : g)                                                  \
  ROW(displaces, 2, 2, T(b > a || b != b))                                                                             \
  ROW(first_largest, 2, 2, displaces_of(a, b) != 0 ? b : a)                                                            \
  ROW(clamp_min, 2, 1, a != a ? a : fmax(a, b), a >= b ? g : 0)                                                        \
  ROW(clamp_max, 2, 1, a != a ? a : fmin(a, b), a <= b ? g : 0)                                                        \
  /* Later releases of PyTorch give a value on the bound no gradient. */                                               \
  ROW(clamp_above, 2, 1, clamp_min_of(a, b), a > b ? g : 0)                                                            \
  ROW(clamp_below, 2, 1, clamp_max_of(a, b), a < b ? g : 0)                                                            \
  ROW(hardtanh, 3, 1, clamp_max_of(clamp_min_of(a, b), c), a <= b || a >= c ? 0 : g)                                   \
  ROW(lt, 2, 2, T(a < b))                                                                                              \
  ROW(le, 2, 2, T(a <= b))                                                                                             \
  ROW(gt, 2, 2, T(a > b))                                                                                              \
  ROW(ge, 2, 2, T(a >= b))                                                                                             \
  ROW(eq, 2, 2, T(a == b))                                                                                             \
  ROW(ne, 2, 2, T(a != b))                                                                                             \
  ROW(where, 3, 3, a != 0 ? b : c, 0, a != 0 ? g : 0, a != 0 ? 0 : g)                                                  \
  ROW(masked_fill, 3, 3, a != 0 ? b : c, 0, a != 0 ? g : 0, a != 0 ? 0 : g)

// The same for integers, which wrap round and have no gradient. T has 64 bits, and a divisor is positive.
#define EPIFUSE_WHOLE(ROW)                                                                                             \
  ROW(whole_add, 2, 2, T(0ULL + a + b))                                                                                \
  ROW(whole_sub, 2, 2, T(0ULL + a - b))                                                                                \
  ROW(whole_mul, 2, 2, T(1ULL * a * b))                                                                                \
  ROW(whole_neg, 1, 1, T(0ULL - a))                                                                                    \
  ROW(whole_abs, 1, 1, a < 0 ? T(0ULL - a) : a)                                                                        \
  ROW(whole_floordiv, 2, 1, a / b - T(a % b < 0))                                                                      \
  ROW(whole_mod, 2, 1, a % b + b * T(a % b < 0))                                                                       \
  ROW(whole_maximum, 2, 2, a > b ? a : b)                                                                              \
  ROW(whole_minimum, 2, 2, a < b ? a : b)                                                                              \
  ROW(whole_clamp_min, 2, 1, a > b ? a : b)                                                                            \
  ROW(whole_clamp_max, 2, 1, a < b ? a : b)                                                                            \
  ROW(whole_where, 3, 3, a != 0 ? b : c)

// A line of the first table is four rows: the operator, and the gradients of a, b and c, which take all of a, b, c and g.
#define EPIFUSE_FOUR_ROWS(ONE, name, operands, shaping, formula, of_a, of_b, of_c, ...) \
  ONE(name, operands, shaping, formula) ONE(name##_da, 4, 4, of_a) ONE(name##_db, 4, 4, of_b) ONE(name##_dc, 4, 4, of_c)
// clang-format on

namespace epifuse::program {

namespace formulas {

using std::atan, std::cos, std::erf, std::exp, std::expm1, std::fabs, std::fma, std::fmax, std::fmin, std::log,
    std::log1p, std::pow, std::sin, std::sqrt, std::tanh;

template <class T>
T rsqrt(T x) {
  return 1 / sqrt(x);
}

#define EPIFUSE_FORMULA(name, operands, shaping, formula)                                                           \
  template <class T>                                                                                                \
  T name##_of([[maybe_unused]] T a, [[maybe_unused]] T b = 0, [[maybe_unused]] T c = 0, [[maybe_unused]] T g = 0) { \
    return formula;                                                                                                 \
  }
#define EPIFUSE_FORMULAS(...) EPIFUSE_FOUR_ROWS(EPIFUSE_FORMULA, __VA_ARGS__, 0, 0, 0, 0)
EPIFUSE_POINTWISE(EPIFUSE_FORMULAS)
EPIFUSE_WHOLE(EPIFUSE_FORMULA)

}  // namespace formulas

struct Row {
  std::string_view name;
  int operands, shaping;
  std::string_view formula;
  float (*in_float)(float, float, float, float);
  double (*in_double)(double, double, double, double);
  std::int64_t (*in_whole)(std::int64_t, std::int64_t, std::int64_t, std::int64_t) = nullptr;

  [[nodiscard]] bool mentions(std::string_view word) const {
    const auto is_in_word = [&](std::size_t at) {
      return at < formula.size() && (std::isalnum(formula[at]) != 0 || formula[at] == '_');
    };
    for (auto at = formula.find(word); at != std::string_view::npos; at = formula.find(word, at + 1)) {
      if (!is_in_word(at - 1) && !is_in_word(at + word.size())) return true;
    }
    return false;
  }

  // Whether it is worth a launch not to work it out again for every row that it is broadcast to.
  [[nodiscard]] constexpr bool is_costly() const {
    for (const std::string_view part : {"/ ", "sqrt", "pow", "exp", "log", "sin", "cos", "tan", "erf", "_of"}) {
      if (formula.find(part) != std::string_view::npos) return true;
    }
    return false;
  }
};

#define EPIFUSE_ROW(name, operands, shaping, formula) \
  Row{#name, operands, shaping, #formula, formulas::name##_of<float>, formulas::name##_of<double>},
#define EPIFUSE_ROWS(...) EPIFUSE_FOUR_ROWS(EPIFUSE_ROW, __VA_ARGS__, 0, 0, 0, 0)
#define EPIFUSE_WHOLE_ROW(name, operands, shaping, formula) \
  Row{#name, operands, shaping, #formula, nullptr, nullptr, formulas::name##_of<std::int64_t>},
inline constexpr std::array kRows = {EPIFUSE_POINTWISE(EPIFUSE_ROWS) EPIFUSE_WHOLE(EPIFUSE_WHOLE_ROW)};

constexpr const Row& gradient_row(int row, int operand) { return kRows[row + 1 + operand]; }

// Or -1.
constexpr int row_named(std::string_view name) {
  for (int row = 0; row < static_cast<int>(kRows.size()); ++row) {
    if (kRows[row].name == name) return row;
  }
  return -1;
}

}  // namespace epifuse::program
