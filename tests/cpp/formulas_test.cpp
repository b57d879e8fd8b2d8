// A formula gives what the traced code would give, or nothing.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "ir/int.hpp"

namespace epifuse::program {
namespace {

template <class Code>
Formula traced(Code code, std::int64_t a, std::int64_t b) {
  Tracer tracer;
  const Int first = tracer.input(0, a), second = tracer.input(1, b);
  return tracer.finish(code(first, second));
}

Ints tiles(Int rows, Int width) {
  const Int lanes = width % 8 == 0 ? 8 : 1;
  return {ceil_div(rows * width, 256 * lanes), std::min(rows, Int(16)), gcd(width, 12) << 1, bit_width(rows) - 1};
}

TEST(Formula, AgreesWithTheCodeWhereverItAnswers) {
  const Formula formula = traced(tiles, 100, 64);
  for (std::int64_t rows = 1; rows < 200; ++rows) {
    for (std::int64_t width = 1; width < 100; ++width) {
      const auto results = formula.results_for(std::array{rows, width});
      ASSERT_EQ(results.has_value(), rows > 16 && width % 8 == 0);
      const Ints expected = tiles(rows, width);
      EXPECT_EQ(results.value_or(Sizes(expected.begin(), expected.end())), Sizes(expected.begin(), expected.end()));
    }
  }
}

TEST(Formula, ANumberTakenOutMustBeTheSameAgain) {
  const Formula formula = traced([](Int a, Int b) { return Ints{Int(std::int64_t{a} * 3) + b}; }, 5, 1);
  EXPECT_EQ(formula.results_for(Sizes{5, 9}), Sizes{24});
  EXPECT_FALSE(formula.results_for(Sizes{6, 9}));
}

TEST(Formula, ATestStillProtectsADivision) {
  const Formula formula = traced([](Int a, Int b) { return Ints{b == 0 ? a : a / b}; }, 12, 4);
  EXPECT_EQ(formula.results_for(Sizes{12, 5}), Sizes{2});
  EXPECT_FALSE(formula.results_for(Sizes{12, 0}));
}

}  // namespace
}  // namespace epifuse::program
