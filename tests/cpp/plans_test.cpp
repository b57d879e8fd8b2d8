// The GPU's planning, which is all host code.
#include <gtest/gtest.h>

#include "kernels/conv/plan.hpp"
#include "kernels/elementwise/walk.hpp"
#include "kernels/gemm/gemm.hpp"

namespace epifuse {
namespace {

constexpr Gpu kH100{.capability = 90, .processors = 132};

View halves(std::initializer_list<std::int64_t> shape) {
  alignas(16) static const std::uint16_t never_read[8] = {};
  return dense(never_read, DType::float16, shape);
}

TEST(GemmPlan, KeepsAwayFromShapesWhereCublasSplitsK) {
  EXPECT_TRUE(gemm::matches_cublas(1, 2560, 8));
  EXPECT_TRUE(gemm::matches_cublas(512, 3072, 3072));
  EXPECT_FALSE(gemm::matches_cublas(2048, 3072, 56));
  EXPECT_FALSE(gemm::matches_cublas(96, 8192, 11040));
  EXPECT_FALSE(gemm::matches_cublas(4640, 28672, 568));
}

TEST(GemmPlan, GivesSmallProductsSmallTiles) {
  const auto area = [](const gemm::Shape& shape) {
    const gemm::Tiling& tiling = gemm::kTilings.at(gemm::choose_tiling(gemm::Loop::hopper, shape, false, kH100));
    return tiling.rows * tiling.columns;
  };
  EXPECT_EQ(area({34, 256, 256}), 64 * 64);
  EXPECT_EQ(area({50000, 1024, 1024, gemm::Mode::gated}), 128 * 192);
  EXPECT_TRUE(gemm::forward_pays({50000, 1024, 1024, gemm::Mode::gated}, kH100));
  EXPECT_FALSE(gemm::forward_pays({600, 3072, 12288}, kH100));
}

TEST(GemmPlan, LeavesLargePlainLayersToCublas) {
  EXPECT_TRUE(gemm::plain_pays({2000, 1024, 1024}, kH100));
  EXPECT_FALSE(gemm::plain_pays({50000, 1024, 1024}, kH100));
}

TEST(GemmPlan, SchedulesCoverTheProductOnAnyNumberOfProcessors) {
  for (const gemm::Tiling& tiling : gemm::kTilings) {
    for (const int processors : {1, 16, 114, 132}) {
      const gemm::Schedule schedule = gemm::plan_schedule(tiling, 4097, 4104, 77, {90, processors});
      EXPECT_EQ(schedule.down, ceil_div(4097, 2 * tiling.tile_rows()));
      EXPECT_EQ(schedule.across, 39);
      EXPECT_EQ(schedule.steps, 65);
      EXPECT_EQ(schedule.box_rows, tiling.tile_rows());
      EXPECT_EQ(schedule.blocks, 2 * std::max(processors / 2, 1));
      EXPECT_GE(schedule.group, 1);
    }
  }
}

TEST(GemmPlan, EachArchitectureHasAmpereTilingsWithinItsSharedMemory) {
  for (const auto& [capability, kilobytes] : {std::pair{75, 64}, {80, 163}, {86, 99}, {89, 99}, {120, 99}}) {
    for (const bool backward : {false, true}) {
      const std::vector<int> tilings = gemm::tilings_of(gemm::Loop::ampere, backward, {capability, 40});
      EXPECT_FALSE(tilings.empty());
      for (const int index : tilings) {
        EXPECT_LE(gemm::warp_tiling(index, backward).shared_bytes(), 1024 * kilobytes);
        EXPECT_EQ(gemm::warp_tiling(index, backward).is_async(), capability >= 80);
      }
    }
    const auto chosen = [gpu = Gpu{capability, 40}](const gemm::Shape& shape) {
      return gemm::kWarpTilings.at(gemm::choose_tiling(gemm::Loop::ampere, shape, false, gpu));
    };
    EXPECT_EQ(chosen({34, 256, 256}).tile_rows(), 64);
    EXPECT_GE(chosen({50000, 1024, 1024}).tile_rows(), 128);
    const gemm::Schedule schedule = gemm::plan_schedule(chosen({4097, 4104, 4928}), 4097, 4104, 154, {capability, 40});
    EXPECT_EQ(schedule.blocks, 33 * 39);
  }
}

TEST(Walk, MergesAxesButNotAcrossTheChannels) {
  const View x = halves({2, 6, 4, 8});
  EXPECT_EQ(plan_walk({.forward = {.x = x, .out = x}}).rank, 1);
  const Walk walk = plan_walk({.forward = {.x = x, .bias = halves({6}), .out = x, .axis = 1}});
  EXPECT_EQ(walk.rank, 3);
  EXPECT_EQ(walk.channel_axis, 1);
  EXPECT_EQ(walk.shape[2], 32);
  EXPECT_EQ(plan_threads(walk, kH100).width, 8);
}

TEST(Walk, IsFlatOnlyForAContiguousActivationAlone) {
  const auto is_flat = [](const Elementwise& call) { return plan_threads(plan_walk({.forward = call}), kH100).flat; };
  const View x = halves({4, 64});
  const View large = halves({1 << 20, 1 << 13});
  EXPECT_TRUE(is_flat({.x = x, .out = x}));
  EXPECT_FALSE(is_flat({.x = large, .out = large}));
  EXPECT_FALSE(is_flat({.x = x, .value = x, .out = x}));
  EXPECT_FALSE(is_flat({.x = halves({1, 64}), .bias = halves({64}), .out = halves({1, 64}), .axis = 1}));
  EXPECT_FALSE(is_flat({.x = slice(halves({4, 128}), 1, 0, 64), .out = x}));
}

TEST(Walk, KeepsThreadNumbersSmallOnHugeOperandsAndNeverStepsAlongChannels) {
  const View x = halves({std::int64_t{1} << 20, 32771});
  const Walk walk = plan_walk({.forward = {.x = x, .bias = halves({32771}), .out = x, .axis = 1}});
  const ThreadPlan plan = plan_threads(walk, kH100);
  EXPECT_EQ(plan.width, 1);
  EXPECT_LE(plan.threads, INT32_MAX);
  EXPECT_NE(plan.step_axis, walk.channel_axis);
}

TEST(ConvPlan, SlicesCoverEveryChunkInOneWave) {
  const conv::Slicing slicing = conv::plan_slices(halves({48, 1041, 1024}), conv::kForwardPace, kH100);
  EXPECT_EQ(slicing.chunks, 48 * 66);
  EXPECT_EQ(slicing.slices, ceil_div(slicing.chunks, slicing.chunks_per_slice));
  EXPECT_LE(slicing.slices * 1024 / conv::kBlock, kH100.processors * conv::kForwardPace.blocks);
}

}  // namespace
}  // namespace epifuse
