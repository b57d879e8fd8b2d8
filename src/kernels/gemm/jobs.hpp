// What the GEMM's kernels are given. `Source` is how a loop reads and writes a matrix: a Matrix or a TensorMap.
#pragma once

#include "epifuse/epilogue.hpp"
#include "kernels/gemm/plan.hpp"

namespace epifuse::gemm {

// Of 16-bit values.
struct Matrix {
  void* data = nullptr;
  std::int64_t pitch = 0;
  int rows = 0, columns = 0;
};

// CUtensorMap, which TMA reads. Loads past the edge give zeros, and stores there are dropped.
struct alignas(64) TensorMap {
  std::uint64_t opaque[16];
};

inline constexpr int kMostLayersPerLaunch = 24;

// A warp stores its results a chunk at a time.
inline constexpr int kChunkRows = 16;
constexpr int chunk_columns(int panel) { return panel % 32 == 0 ? 32 : 16; }

template <class Source, Mode kMode>
struct ForwardJob {
  static constexpr int kLayers = kMode == Mode::multi ? kMostLayersPerLaunch : (kMode == Mode::gated ? 2 : 1);

  struct Layer {
    const void* bias;
    std::int64_t bias_stride;
    int width, first_panel;
  };

  Source x, out;
  Source weights[kLayers], sums[kLayers];  // `sums` get the pre-activations, which are all that `multi` writes
  Layer layers[kLayers];
  Schedule schedule;
  Epilogue epilogue;
  int layer_count;
  bool saves, late_bias;
};

// Each warp leaves one row of bias sums for its share of a tile.
inline constexpr int kPartialRowsPerTile = 4;

template <class Source>
struct BackwardJob {
  Source x, weight;
  Schedule schedule;  // with no steps, x is the product itself
  Matrix gates, values, out, grad_gates, grad_values;
  float* partial;
  Epilogue epilogue;
};

}  // namespace epifuse::gemm
