// Whether a product takes our GEMM, and with which tiling. Pure functions of the shape.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/device.hpp"

namespace epifuse::gemm {

enum class Loop : std::uint8_t { hopper, ampere };

struct Choice {
  static constexpr int kAny = -1;

  Loop loop;
  int tiling = kAny;  // an index among that loop's
};

inline constexpr int kHopperThreads = 384;
inline constexpr int kDepth = 64;  // K per stage of the Hopper loop: one 128-byte swizzled row

// Of the Hopper loop. A block has two teams of four warps, each with a rows x columns accumulator. In pingpong they own
// alternate tiles, so that one's epilogue hides behind the other's products. Otherwise they share a tile of twice the
// rows.
struct Tiling {
  int rows, columns;
  bool pingpong;
  int stages;
  int scratch_bytes;  // of each warp: a ring of chunks to store, or going backward its part of the tile

  [[nodiscard]] constexpr int tile_rows() const { return pingpong ? rows : 2 * rows; }
  // A tile is two panels side by side: a gate and its value, or any two runs of output columns.
  [[nodiscard]] constexpr int panel() const { return columns / 2; }
  [[nodiscard]] constexpr int stage_bytes() const { return 2 * kDepth * (tile_rows() + columns); }
  [[nodiscard]] constexpr int barriers_at() const { return stages * stage_bytes() + 8 * scratch_bytes; }
  [[nodiscard]] constexpr int shared_bytes() const { return barriers_at() + 8 * (2 * stages + 2); }
};

inline constexpr std::array<Tiling, 8> kTilings = {{
    {192, 128, true, 5, 3072},
    {128, 192, true, 5, 3072},
    {128, 160, true, 6, 1024},
    {128, 128, true, 6, 4096},
    {64, 256, false, 4, 4096},
    {64, 128, false, 6, 4096},
    {64, 64, false, 8, 4096},
    {64, 64, true, 12, 4096},
}};

inline constexpr Tiling kBackwardTiling = {128, 128, true, 5, 8192};

// The most shared memory that one block may have.
constexpr int shared_bytes_of(int capability) {
  return 1024 * (capability < 80 ? 64 : capability == 90 ? 227 : capability == 80 ? 163 : 99);
}

// Of the Ampere loop. A block has down x across warps, each with a rows x columns accumulator.
struct WarpTiling {
  int rows, columns, down, across;
  int depth, stages;
  int blocks;  // for which a processor must have registers

  [[nodiscard]] constexpr int threads() const { return 32 * down * across; }
  [[nodiscard]] constexpr int tile_rows() const { return down * rows; }
  [[nodiscard]] constexpr int tile_columns() const { return across * columns; }
  [[nodiscard]] constexpr int panel() const { return columns / 2; }
  [[nodiscard]] constexpr int shared_bytes() const { return 2 * stages * depth * (tile_rows() + tile_columns()); }
  // With two stages the next one waits in registers, since sm_75 has no cp.async.
  [[nodiscard]] constexpr bool is_async() const { return stages > 2; }
  // Hopper has them all, so that it can test them.
  [[nodiscard]] constexpr bool suits(int capability) const {
    return capability == 90 || (is_async() == (capability >= 80) && shared_bytes() <= shared_bytes_of(capability));
  }
};

inline constexpr std::array<WarpTiling, 8> kWarpTilings = {{
    {64, 64, 2, 2, 64, 3, 2},
    {64, 64, 2, 2, 32, 3, 2},
    {64, 64, 4, 2, 32, 4, 1},
    {64, 64, 2, 4, 64, 3, 1},
    {32, 64, 2, 2, 32, 4, 3},
    {32, 32, 2, 2, 64, 3, 4},
    {64, 64, 2, 2, 32, 2, 2},
    {32, 32, 2, 2, 32, 2, 4},
}};

// Their warps are laid out as those of kBackwardTiling, so that all give the bias sums the same order.
inline constexpr std::array<WarpTiling, 3> kBackwardWarpTilings = {{
    {32, 128, 4, 1, 64, 3, 2},
    {32, 128, 4, 1, 32, 3, 2},
    {32, 128, 4, 1, 32, 2, 2},
}};

constexpr WarpTiling warp_tiling(int index, bool backward) {
  return backward ? kBackwardWarpTilings[index] : kWarpTilings[index];
}

enum class Mode : std::uint8_t { plain, gated, multi };

// x is [m, k]. The result is [m, n], or for `multi` there are `layers` results that are n wide on average.
struct Shape {
  std::int64_t m, k, n;
  Mode mode = Mode::plain;
  int layers = 1;
};

// Whether the rule and the costs below were measured on such a GPU: an H100 SXM or an H200.
constexpr bool is_measured(const Gpu& gpu) { return gpu.capability == 90 && gpu.processors == 132; }

// Whether cuBLAS sums K in one piece for this product, as our kernel does. Only then are the bits the same.
bool matches_cublas(std::int64_t m, std::int64_t k, std::int64_t n);

// Whether the Hopper loop is faster than cuBLAS: with an elementwise pass, or for `multi` once for each layer.
bool forward_pays(const Shape& shape, const Gpu& gpu);
bool backward_pays(const Shape& shape, const Gpu& gpu);
// For a layer with no epilogue: whether the host would take longer to call cuBLAS than our kernel takes to run.
bool plain_pays(const Shape& shape, const Gpu& gpu);

// Hopper's by its cost model. Ampere's is the first that suits the GPU and fills it, for callers that cannot time them.
int choose_tiling(Loop loop, const Shape& shape, bool backward, const Gpu& gpu);

// Those that the GPU can run.
std::vector<int> tilings_of(Loop loop, bool backward, const Gpu& gpu);

// Blocks go down `group` tiles before they move right, so that a wave's operands stay in L2. On Hopper a cluster of two
// blocks owns a pair of tiles, one above the other, and shares the loads of their weights: `down` counts pairs.
struct Schedule {
  int down, across, group, steps;
  int blocks;
  // TMA is slow to fill rows past the end with zeros. So a short x is loaded in a box of its own height, and a tile
  // below x loads none. The rows of sums that then hold rubbish are never stored.
  int rows, box_rows;
};

Schedule plan_schedule(const Tiling& tiling, std::int64_t m, std::int64_t k, std::int64_t panels, const Gpu& gpu);
Schedule plan_schedule(const WarpTiling& tiling, std::int64_t m, std::int64_t k, std::int64_t panels, const Gpu& gpu);

}  // namespace epifuse::gemm
