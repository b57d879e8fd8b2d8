#include <gtest/gtest.h>

#include "core/philox.hpp"
#include "kernels/activations/epilogue.hpp"
#include "kernels/dropout/mask.hpp"

namespace epifuse {
namespace {

template <class T>
void expect_nearest_even_rounding(std::uint32_t infinity) {
  for (std::uint32_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(static_cast<T>(bits));
    const float middle = low + (widen(static_cast<T>(bits + 1)) - low) / 2;
    ASSERT_EQ(narrow<T>(-low), static_cast<T>(bits | 0x8000U));
    ASSERT_EQ(narrow<T>(std::nextafter(middle, 0.F)), static_cast<T>(bits));
    ASSERT_EQ(narrow<T>(middle), static_cast<T>(bits + bits % 2));
    ASSERT_EQ(narrow<T>(std::nextafter(middle, INFINITY)), static_cast<T>(bits + 1));
  }
  EXPECT_EQ(narrow<T>(3.4e38F), static_cast<T>(infinity));
  EXPECT_TRUE(std::isnan(round_to<T>(NAN)));
}

TEST(Numbers, RoundToNearestEven) {
  expect_nearest_even_rounding<Half>(0x7c00);
  expect_nearest_even_rounding<BFloat>(0x7f80);
}

TEST(Activations, EachDerivativeIsTheSlopeOfItsFunction) {
  const auto check = []<class A>(A) {
    EXPECT_EQ(activation(A::kName), kActivation<A>);
    for (const float x : {-6.F, -1.3F, -0.2F, 0.4F, 2.F, 7.F}) {
      constexpr float kStep = 1.F / 128;
      const float rise = A::forward(One<float>{x + kStep}).value - A::forward(One<float>{x - kStep}).value;
      EXPECT_NEAR(A::template backward<Math<float>>(x, 1), rise / (2 * kStep), 2e-4) << A::kName << " at " << x;
    }
  };
  int checked = 0;
  while (visit(activations::All{}, Activation{checked}, check)) ++checked;
  EXPECT_GE(checked, 12);
}

TEST(HostMath, IsWithinTwoUlpsOfTheTrueValue) {
  const auto expect_near = [](const char* name, float x, float ours, double truth) {
    const auto nearest = static_cast<float>(truth);
    if (ours == nearest || (std::isnan(ours) && std::isnan(nearest))) return;
    const double ulp = std::nextafter(std::fabs(nearest), INFINITY) - std::fabs(nearest);
    ASSERT_LE(std::fabs(ours - truth), 2 * ulp) << name << " of " << x;
  };
  for (std::uint64_t bits = 0; bits <= UINT32_MAX && !HasFailure(); bits += bits % 2 == 0 ? 8191 : 8193) {
    const auto x = std::bit_cast<float>(static_cast<std::uint32_t>(bits));
    const double wide = x;
    expect_near("exp", x, host::exp(x), std::exp(wide));
    expect_near("tanh", x, host::tanh(x), std::tanh(wide));
    expect_near("erf", x, host::erf(x), std::erf(wide));
    expect_near("atan", x, host::atan(x), std::atan(wide));
    if (!(std::fabs(x) <= host::kLargestAngle)) continue;
    expect_near("sin", x, host::sine(x, 0), std::sin(wide));
    expect_near("cos", x, host::sine(x, 0.5), std::cos(wide));
  }
}

TEST(Dropout, DropsFromTheFirstWordThatRoundsToTheChanceOfKeeping) {
  EXPECT_EQ(cuda::first_dropped(0), 0U);
  EXPECT_EQ(cuda::first_dropped(0.5F), 0x80000000U - 64);
  EXPECT_EQ(cuda::first_dropped(1), 0xffffff80U);
}

TEST(Philox, GivesThePublishedAnswer) {
  const RandomWords random = philox(0, 0);
  EXPECT_EQ(random.words[0], 0x6627e8d5U);
  EXPECT_EQ(random.words[3], 0x9b00dbd8U);
}

}  // namespace
}  // namespace epifuse
