#include <algorithm>

#include "copy/copy.hpp"
#include "core/launch.cuh"
#include "core/views.hpp"

namespace epifuse::cuda {
namespace {

constexpr int kBlock = 256, kTile = 64;

template <class T>
__global__ __launch_bounds__(kBlock) void cast_many(const __grid_constant__ Casts casts) {
  struct alignas(8) Narrow {
    T values[4];
  };
  const Casts::Job& job = casts.jobs[blockIdx.y];
#pragma unroll 4
  for (std::int64_t i = blockIdx.x * kBlock + threadIdx.x; i < job.count / 4; i += gridDim.x * kBlock) {
    const float4 wide = __ldg(reinterpret_cast<const float4*>(job.from) + i);
    static_cast<Narrow*>(job.to)[i] = {{narrow<T>(wide.x), narrow<T>(wide.y), narrow<T>(wide.z), narrow<T>(wide.w)}};
  }
}

struct Transposition {
  const std::uint16_t* from;
  std::uint16_t* to;
  std::int64_t rows, columns, batch_stride, column_stride;
  unsigned down, across;
};

__global__ __launch_bounds__(kBlock) void transpose_tiles(const Transposition p) {
  __shared__ std::uint16_t tile[kTile][kTile + 2];  // padded, so that a column meets every bank
  const std::int64_t batch = blockIdx.x / (p.down * p.across);
  const std::int64_t top = std::int64_t{blockIdx.x % p.down} * kTile,
                     left = std::int64_t{blockIdx.x / p.down % p.across} * kTile;
  const int inner = threadIdx.x % kTile, first = threadIdx.x / kTile;
  const int rows = min(p.rows - top, std::int64_t{kTile}), columns = min(p.columns - left, std::int64_t{kTile});

  const std::uint16_t* from = p.from + batch * p.batch_stride + left * p.column_stride + top + inner;
#pragma unroll
  for (int step = 0; step < kTile; step += kBlock / kTile) {
    const int column = first + step;
    tile[column][inner] = inner < rows && column < columns ? __ldg(from + column * p.column_stride) : 0;
  }
  __syncthreads();
  std::uint16_t* to = p.to + (batch * p.rows + top) * p.columns + left + inner;
#pragma unroll
  for (int step = 0; step < kTile; step += kBlock / kTile) {
    const int row = first + step;
    if (row < rows && inner < columns) to[row * p.columns] = tile[inner][row];
  }
}

}  // namespace

void cast(const Casts& casts, DType dtype, const Context& context) {
  constexpr std::int64_t kMostBlocks = 4096;
  if (casts.size == 0) return;
  const std::int64_t largest = std::ranges::max_element(casts.jobs, {}, &Casts::Job::count)->count;
  const dim3 grid(std::clamp<std::int64_t>(largest / (16 * kBlock), 1, kMostBlocks), casts.size);
  launch(dtype == DType::float16 ? cast_many<Half> : cast_many<BFloat>, context, grid, kBlock, casts);
}

void untranspose(const View& from, void* to, const Context& context) {
  const std::int64_t down = ceil_div(from.shape[1], kTile), across = ceil_div(from.shape[2], kTile);
  launch(transpose_tiles, context, blocks_for(from.shape[0] * down * across, 1), kBlock,
         Transposition{static_cast<const std::uint16_t*>(from.data), static_cast<std::uint16_t*>(to), from.shape[1],
                       from.shape[2], from.strides[0], from.strides[2], static_cast<unsigned>(down),
                       static_cast<unsigned>(across)});
}

}  // namespace epifuse::cuda
