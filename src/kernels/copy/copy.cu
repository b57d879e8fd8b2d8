#include "core/kernel.cuh"
#include "kernels/copy/copy.hpp"

namespace epifuse::cuda {

constexpr int kBlock = kCopyBlock, kTile = Transposition::kTile;

EPIFUSE_KERNEL(cast_many, 0, Casts, __launch_bounds__(kBlock)) {
  using T = Element;
  struct alignas(8) Narrow {
    T values[4];
  };
  const Casts::Job& job = p.jobs[blockIdx.y];
#pragma unroll 4
  for (std::int64_t i = blockIdx.x * kBlock + threadIdx.x; i < job.count / 4; i += gridDim.x * kBlock) {
    const float4 wide = __ldg(reinterpret_cast<const float4*>(job.from) + i);
    static_cast<Narrow*>(job.to)[i] = {{narrow<T>(wide.x), narrow<T>(wide.y), narrow<T>(wide.z), narrow<T>(wide.w)}};
  }
}

EPIFUSE_KERNEL(copy_many, 0, Copies, __launch_bounds__(kBlock)) {
  const auto& [from, to, bytes] = p.jobs[blockIdx.y];
  const bool are_in_step = ((reinterpret_cast<std::int64_t>(from) ^ reinterpret_cast<std::int64_t>(to)) & 15) == 0;
  const std::int64_t head = are_in_step ? min(bytes, -reinterpret_cast<std::int64_t>(from) & 15) : bytes;
  const std::int64_t vectors = (bytes - head) / 16, first = blockIdx.x * kBlock + threadIdx.x;
#pragma unroll 4
  for (std::int64_t i = first; i < vectors; i += gridDim.x * kBlock)
    reinterpret_cast<uint4*>(to + head)[i] = __ldg(reinterpret_cast<const uint4*>(from + head) + i);
  for (std::int64_t i = first; i < bytes - 16 * vectors; i += gridDim.x * kBlock) {
    const std::int64_t odd = i < head ? i : i + 16 * vectors;
    to[odd] = from[odd];
  }
}

EPIFUSE_KERNEL(transpose_tiles, 0, Transposition, __launch_bounds__(kBlock)) {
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

}  // namespace epifuse::cuda
