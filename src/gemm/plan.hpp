// Whether a product takes the Hopper kernel, and with which tiling. Pure functions of the shape.
#pragma once

#include <array>
#include <cstdint>

#include "core/device.hpp"

namespace epifuse::gemm {

inline constexpr int kDepth = 64;  // K per stage: one 128-byte swizzled row

// A block has two teams of four warps, each with a rows x columns accumulator. In pingpong they own alternate tiles,
// so that one's epilogue hides behind the other's products. Otherwise they share a tile of twice the rows.
struct Tiling {
  int rows, columns;
  bool pingpong;
  int stages;
  int ring;  // store buffers per warp

  [[nodiscard]] constexpr int tile_rows() const { return pingpong ? rows : 2 * rows; }
  // A tile is two panels side by side: a gate and its value, or any two runs of output columns.
  [[nodiscard]] constexpr int panel() const { return columns / 2; }
};

inline constexpr std::array<Tiling, 8> kTilings = {{
    {192, 128, true, 5, 3},
    {128, 192, true, 5, 3},
    {128, 160, true, 6, 2},
    {128, 128, true, 6, 4},
    {64, 256, false, 4, 4},
    {64, 128, false, 6, 4},
    {64, 64, false, 8, 4},
    {64, 64, true, 12, 4},
}};

inline constexpr Tiling kBackwardTiling = {128, 128, true, 5, 0};

enum class Mode : std::uint8_t { plain, gated, multi };

// x is [m, k]. The result is [m, n], or for `multi` there are `layers` results that are n wide on average.
struct Shape {
  std::int64_t m, k, n;
  Mode mode = Mode::plain;
  int layers = 1;
};

// Whether cuBLAS sums K in one piece for this product, as our kernel does. Only then are the bits the same.
bool matches_cublas(std::int64_t m, std::int64_t k, std::int64_t n);

// Whether our kernel is faster than cuBLAS: with an elementwise pass, or for `multi` once for each layer.
bool forward_pays(const Shape& shape, const Gpu& gpu);
bool backward_pays(const Shape& shape, const Gpu& gpu);
// For a layer with no epilogue: whether the host would take longer to call cuBLAS than our kernel takes to run.
bool plain_pays(const Shape& shape, const Gpu& gpu);

// An index into kTilings.
int choose_tiling(const Shape& shape, const Gpu& gpu);

// A cluster of two blocks owns two tiles, one above the other, and shares the loads of their weights.
// Clusters go down `group` such pairs before they move right, so that a wave's operands stay in L2.
struct Schedule {
  int down, across, group, steps;
  int clusters;
  // TMA is slow to fill rows past the end with zeros. So a short x is loaded in a box of its own height, and a tile
  // below x loads none. The rows of sums that then hold rubbish are never stored.
  int rows, box_rows;
};

Schedule plan_schedule(const Tiling& tiling, std::int64_t m, std::int64_t k, std::int64_t panels, const Gpu& gpu);

}  // namespace epifuse::gemm
