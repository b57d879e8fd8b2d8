// What the PyTorch operators need beyond the public API: a cheap test of support, and a tiling of their choice.
#pragma once

#include "epifuse/linear.hpp"
#include "gemm/plan.hpp"

namespace epifuse::gemm {

// Why the Hopper kernels cannot take these, or null if they can. They expect views that passed the checks.
const char* obstacle(const Gpu& gpu);
const char* obstacle(const View& matrix);
const char* obstacle(const Epilogue& epilogue);

Shape shape_of(const MultiLinear& call);

inline constexpr int kChooseTiling = -1;

Status run(const Linear& call, const Context& context, int tiling);
Status run(const MultiLinear& call, const Context& context, int tiling);

inline constexpr int kMostLayersPerLaunch = 24;

// Each warp of LinearBackward leaves one row of bias sums for its share of a tile.
inline constexpr int kPartialRowsPerTile = 4;

// The launchers. Their calls are checked and not empty.
template <class T>
void launch_linear(const Linear& call, int tiling, const Gpu& gpu, const Context& context);
template <class T>
void launch_multi_linear(const MultiLinear& call, int tiling, const Gpu& gpu, const Context& context);
template <class T>
void launch_linear_backward(const LinearBackward& call, float* partial, const Gpu& gpu, const Context& context);

}  // namespace epifuse::gemm
