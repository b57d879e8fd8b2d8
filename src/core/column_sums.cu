#include "core/column_sums.hpp"
#include "core/kernel.cuh"

namespace epifuse {

EPIFUSE_KERNEL(column_sums, 0, ColumnSums, __launch_bounds__(ColumnSums::kMaxThreads)) {
  constexpr int kColumns = ColumnSums::kColumnsPerBlock, kMaxThreads = ColumnSums::kMaxThreads;
  constexpr int kBatch = ColumnSums::kBatch;
  const ColumnSums::Destination& to = p.destinations[blockIdx.y];
  if (to.sums.data == nullptr) return;
  const std::int64_t column = std::int64_t{blockIdx.x} * kColumns + threadIdx.x % kColumns;
  const int first = threadIdx.x / kColumns, step = blockDim.x / kColumns;

  float total = 0;
  if (column < p.columns) {
    const float* from = static_cast<const float*>(p.partial) + (blockIdx.y * p.outer * p.columns + column) * p.inner;
    const unsigned inner = p.inner, terms = p.outer * p.inner;
    for (unsigned start = first; start < terms; start += kBatch * step) {
      float loaded[kBatch];  // all in flight at once
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned term = start + i * step, row = inner == 1 ? term : term / inner;
        loaded[i] = term < terms ? __ldg(from + row * p.columns * inner + (term - row * inner)) : 0.F;
      }
#pragma unroll
      for (const float term : loaded) total += term;
    }
  }

  __shared__ float of_warp[kMaxThreads / 32][kColumns];
  total += __shfl_xor_sync(kAllLanes, total, 8);
  total += __shfl_xor_sync(kAllLanes, total, 16);
  if (threadIdx.x % 32 < kColumns) of_warp[threadIdx.x / 32][threadIdx.x % 32] = total;
  __syncthreads();
  if (threadIdx.x < kColumns && column < p.columns) {
#pragma unroll
    for (int warp = 1; warp < kMaxThreads / 32; ++warp)
      total += warp < blockDim.x / 32 ? of_warp[warp][threadIdx.x] : 0.F;
    to.sums.set(column, to.offset, total);
  }
}

}  // namespace epifuse
