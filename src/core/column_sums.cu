#include "core/column_sums.hpp"
#include "core/launch.cuh"

namespace epifuse::cuda {
namespace {

constexpr int kColumns = 8;  // one 32-byte sector
constexpr int kMaxThreads = 1024;

__global__ __launch_bounds__(kMaxThreads) void column_sums(const __grid_constant__ ColumnSums p) {
  const ColumnSums::Destination& to = p.destinations[blockIdx.y];
  if (to.sums.data == nullptr) return;
  const std::int64_t column = std::int64_t{blockIdx.x} * kColumns + threadIdx.x % kColumns;
  const int first = threadIdx.x / kColumns, step = blockDim.x / kColumns;

  float total = 0;
  if (column < p.columns) {
    const float* from = static_cast<const float*>(p.partial) + (blockIdx.y * p.outer * p.columns + column) * p.inner;
    if (p.inner == 1) {
#pragma unroll 8
      for (std::int64_t row = first; row < p.outer; row += step) total += from[row * p.columns];
    } else {
      for (std::int64_t i = first; i < p.outer * p.inner; i += step) {
        total += from[i / p.inner * p.columns * p.inner + i % p.inner];
      }
    }
  }

  __shared__ float of_warp[kMaxThreads / 32][kColumns];
  total += __shfl_xor_sync(kAllLanes, total, 8);
  total += __shfl_xor_sync(kAllLanes, total, 16);
  if (threadIdx.x % 32 < kColumns) of_warp[threadIdx.x / 32][threadIdx.x % 32] = total;
  __syncthreads();
  if (threadIdx.x < kColumns && column < p.columns) {
    for (int warp = 1; warp < blockDim.x / 32; ++warp) total += of_warp[warp][threadIdx.x];
    to.sums.set(column, to.offset, total);
  }
}

}  // namespace

void add_up(const ColumnSums& sums, const Context& context) {
  int threads = 32;
  while (threads < kMaxThreads && threads < sums.outer * sums.inner) threads *= 2;  // about 8 terms a thread
  launch(column_sums, context, dim3(blocks_for(sums.columns, kColumns).x, sums.jobs), threads, sums);
}

}  // namespace epifuse::cuda
