// What the two main loops, hopper.cuh and ampere.cuh, and the jobs, forward.cuh and backward.cuh, know of each other.
//
// A warp's sums are kSlabs x kColumns / 2 floats a lane: slabs of 16 rows, in the layout that wgmma and mma.sync share.
// Its columns are two panels side by side.
//
// A Loop gives:
//   kSlabs, kColumns, row_of(warp, slab)   the warp's part of its team's tile
//   Source, Store                          how matrices are described, and how a chunk of results is written
//   store_matrix(pairs, cell)              puts 16 x 16 values in shared memory, at cell(row, half of the columns)
// A Job gives:
//   Element, kWeightsByRows                whether a weight's rows run along K, as when going backward
//   kScratchBytes                          shared memory for each warp's epilogue
//   x, schedule                            the left operand, and the order of tiles
//   panel_of(tile column, side)            where one panel of the weights comes from
//   Epilogue                               per-warp state, with prepare() before a tile's products and finish() after
#pragma once

#include "core/kernel.cuh"
#include "kernels/gemm/jobs.hpp"

namespace epifuse::gemm {

// Of a team's tile.
struct Corner {
  int row, tile_column;
};

template <class Source>
struct Panel {
  const Source* weight;
  int column;
};

// The place of a tile, in tiles.
__device__ inline Corner place_of(unsigned tile, const Schedule& s) {
  const unsigned band = s.group * s.across, top = tile / band * s.group, rest = tile % band;
  const unsigned height = min(s.group, s.down - top);
  return {static_cast<int>(top + rest % height), static_cast<int>(rest / height)};
}

// The offset of a 16-byte cell, in rows of kCells. They are swizzled as TMA does it, so that eight rows' cells of one
// index meet in no bank.
template <int kCells>
__device__ __forceinline__ int swizzled(int row, int cell) {
  return 16 * (row * kCells + (cell ^ (kCells >= 8 ? row % 8 : row * kCells / 8 % kCells)));
}

__device__ __forceinline__ std::uint16_t* entry(const Matrix& matrix, int row, int column) {
  return static_cast<std::uint16_t*>(matrix.data) + row * matrix.pitch + column;
}

}  // namespace epifuse::gemm
