// Which calls are recorded, and how many recordings are kept.
#include "runtime/repeats.hpp"

#include <gtest/gtest.h>

#include <random>

namespace epifuse::runtime {
namespace {

using Table = Repeats<int>;

bool is_due(Table& table, const Signature& call) {
  return table.is_due(call, [] { return true; });
}

TEST(Repeats, ACallIsDueAtItsThirdComingAndThenEverMoreSeldom) {
  Table table;
  std::vector<int> due;
  for (int call = 1; call <= 100; ++call) {
    if (is_due(table, {1, {7}})) due.push_back(call);
  }
  EXPECT_EQ(due, (std::vector{3, 4, 6, 10, 18, 34, 66}));
}

TEST(Repeats, ACallThatMayNotBeTriedStaysDue) {
  Table table;
  for (int call = 0; call < 9; ++call) EXPECT_FALSE(table.is_due({1, {7}}, [] { return false; }));
  EXPECT_TRUE(is_due(table, {1, {7}}));
}

TEST(Repeats, RandomLengthsAreHardlyEverDueAndEvictNoRecording) {
  Table table;
  table.keep({1, {0}}, std::make_shared<int>());
  std::seed_seq seed{0};
  std::mt19937 random(seed);
  int due = 0;
  for (int call = 0; call < 20000; ++call)
    due += is_due(table, {1, {1 + static_cast<std::int64_t>(random() % 500)}}) ? 1 : 0;
  EXPECT_LT(due, 10);
  EXPECT_TRUE(table.find({1, {0}}));
}

TEST(Repeats, AnOwnerKeepsTheRecordingsThatItUsedLast) {
  Table table;
  table.keep({2, {0}}, std::make_shared<int>(-1));
  for (int length = 0; length < 100; ++length) {
    table.keep({1, {length}}, std::make_shared<int>(length));
    EXPECT_EQ(*table.find({1, {0}}), 0);
  }
  int kept = 0;
  for (int length = 0; length < 100; ++length) kept += table.find({1, {length}}) ? 1 : 0;
  EXPECT_EQ(kept, Table::kMostRecordings);
  EXPECT_EQ(*table.find({2, {0}}), -1);
}

TEST(Repeats, WeightsThatKeepMovingDoNotCrowdOthersOut) {
  Table table;
  table.keep({0, {0}}, std::make_shared<int>());
  for (std::uint64_t owner = 1; owner < 3 * Table::kMostOwners; ++owner) EXPECT_FALSE(is_due(table, {owner, {0}}));
  EXPECT_TRUE(table.find({0, {0}}));
  EXPECT_TRUE(is_due(table, {1, {0}}) || is_due(table, {1, {0}}) || is_due(table, {1, {0}}));
}

TEST(Allowance, TriesThatNeverRepayAreFew) {
  Allowance allowance;
  int tries = 0;
  for (int call = 0; call < 1000 * Allowance::kPrice; ++call) {
    allowance.earn_by_call();
    tries += allowance.pay() ? 1 : 0;
  }
  EXPECT_NEAR(tries, Allowance::kMostTries + 1000, 1);
}

}  // namespace
}  // namespace epifuse::runtime
