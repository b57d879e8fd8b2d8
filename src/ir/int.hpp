// The integers that planning works with. Under a Tracer, the arithmetic done on those that came from its inputs is kept
// as a Formula, with the outcome of every test. Other inputs that pass the same tests would be planned in the same way,
// so the formula gives their numbers, and nothing is planned again.
#pragma once

#include <bit>
#include <compare>
#include <concepts>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

namespace epifuse::program {

using Sizes = std::vector<std::int64_t>;

enum class Arithmetic : std::uint8_t {
  constant,
  input,
  add,
  subtract,
  multiply,
  divide,
  remainder,
  shift_left,
  shift_right,
  both_bits,
  gcd,
  bit_width,
  square_root,
  float_quotient,  // the bits of the float
  less,            // these three are tests
  equal,
  order,
};

class Int;

template <class T>
concept Whole = std::integral<T> || std::same_as<T, Int>;

template <class A, class B>
concept WithAnInt = Whole<A> && Whole<B> && (std::same_as<A, Int> || std::same_as<B, Int>);

class Int {
 public:
  constexpr Int() = default;
  template <std::integral T>
  constexpr Int(T value) : value_(static_cast<std::int64_t>(value)) {}  // NOLINT(*-explicit-*)

  // Whatever is done with the plain number cannot be followed, so it must be the same again.
  operator std::int64_t() const {  // NOLINT(*-explicit-*)
    if (step_ != kPlain) apply(Arithmetic::equal, *this, value_);
    return value_;
  }

  static Int apply(Arithmetic how, Int a, Int b = 0) {
    const std::int64_t value = result_of(how, a.value_, b.value_);
    return a.step_ == kPlain && b.step_ == kPlain ? Int(value) : traced(how, a, b, value);
  }

  static std::int64_t result_of(Arithmetic how, std::int64_t a, std::int64_t b) {
    switch (how) {
      case Arithmetic::add:
        return a + b;
      case Arithmetic::subtract:
        return a - b;
      case Arithmetic::multiply:
        return a * b;
      case Arithmetic::less:
        return a < b ? 1 : 0;
      case Arithmetic::equal:
        return a == b ? 1 : 0;
      default:
        return rarer_result_of(how, a, b);
    }
  }

  Int operator-() const { return apply(Arithmetic::subtract, 0, *this); }
  Int& operator+=(Int other) { return *this = apply(Arithmetic::add, *this, other); }
  Int& operator*=(Int other) { return *this = apply(Arithmetic::multiply, *this, other); }
  Int& operator/=(Int other) { return *this = apply(Arithmetic::divide, *this, other); }
  Int& operator++() { return *this += 1; }

 private:
  friend class Tracer;
  static constexpr int kPlain = -1;

  static std::int64_t rarer_result_of(Arithmetic how, std::int64_t a, std::int64_t b);
  static Int traced(Arithmetic how, Int a, Int b, std::int64_t value);

  std::int64_t value_ = 0;
  int step_ = kPlain;
};

using Ints = std::vector<Int>;

#define EPIFUSE_OPERATOR(Result, sign, expression) \
  template <class A, class B>                      \
    requires WithAnInt<A, B>                       \
  Result operator sign(A a, B b) {                 \
    using enum Arithmetic;                         \
    return expression;                             \
  }

EPIFUSE_OPERATOR(Int, +, Int::apply(add, a, b))
EPIFUSE_OPERATOR(Int, -, Int::apply(subtract, a, b))
EPIFUSE_OPERATOR(Int, *, Int::apply(multiply, a, b))
EPIFUSE_OPERATOR(Int, /, Int::apply(divide, a, b))
EPIFUSE_OPERATOR(Int, %, Int::apply(remainder, a, b))
EPIFUSE_OPERATOR(Int, <<, Int::apply(shift_left, a, b))
EPIFUSE_OPERATOR(Int, >>, Int::apply(shift_right, a, b))
EPIFUSE_OPERATOR(Int, &, Int::apply(both_bits, a, b))
EPIFUSE_OPERATOR(bool, <, std::int64_t{Int::apply(less, a, b)} != 0)
EPIFUSE_OPERATOR(bool, >, std::int64_t{Int::apply(less, b, a)} != 0)
EPIFUSE_OPERATOR(bool, <=, std::int64_t{Int::apply(less, b, a)} == 0)
EPIFUSE_OPERATOR(bool, >=, std::int64_t{Int::apply(less, a, b)} == 0)
EPIFUSE_OPERATOR(bool, ==, std::int64_t{Int::apply(equal, a, b)} != 0)
EPIFUSE_OPERATOR(bool, !=, std::int64_t{Int::apply(equal, a, b)} == 0)
EPIFUSE_OPERATOR(std::strong_ordering, <=>, std::int64_t{Int::apply(order, a, b)} <=> 0)
#undef EPIFUSE_OPERATOR

inline Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
inline Int gcd(Int a, Int b) { return Int::apply(Arithmetic::gcd, a, b); }
inline Int bit_width(Int x) { return Int::apply(Arithmetic::bit_width, x); }

class Formula {
 public:
  // Nothing, if a test comes out otherwise.
  [[nodiscard]] std::optional<Sizes> results_for(std::span<const std::int64_t> inputs) const;

 private:
  friend class Tracer;

  // Of two earlier steps. `number` is a constant, an input's place, or what a test must give.
  struct Step {
    Arithmetic how;
    int a = 0, b = 0;
    std::int64_t number = 0;
  };

  std::vector<Step> steps_;
  std::vector<int> results_;
};

// One for each thread at most. An Int that outlives it is a plain number, and must not meet another Tracer.
class Tracer {
 public:
  Tracer();
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  Int input(std::size_t place, std::int64_t value);
  Formula finish(std::span<const Int> results);

 private:
  friend class Int;

  int step_of(Int x);
  int add(const Formula::Step& step);
  Int note(Arithmetic how, Int a, Int b, std::int64_t value);

  Formula formula_;
  std::map<std::tuple<Arithmetic, int, int, std::int64_t>, int> known_;
};

}  // namespace epifuse::program
