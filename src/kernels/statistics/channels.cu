// The intrinsics keep each product and sum apart, or fused, as it is in PyTorch's build.
#include "core/kernel.cuh"
#include "core/vector.cuh"
#include "kernels/statistics/channels.hpp"

namespace epifuse::cuda {
namespace {

using Statistics = ChannelStatistics;
using Moments = Statistics::Moments;

constexpr int kTurns = Statistics::kTurns, kWays = Statistics::kWays, kVector = Statistics::kVector;
constexpr int kTile = Statistics::kTile, kBlock = Statistics::kBlock;

template <bool kAreWays>
__device__ __forceinline__ Moments merged(Moments a, Moments b) {
  const float share = __frcp_rn(fmaxf(a.count + b.count, 1)), gap = a.mean - b.mean;
  const float sum =
      kAreWays ? fmaf(b.mean, b.count, __fmul_rn(a.mean, a.count)) : fmaf(a.mean, a.count, __fmul_rn(b.mean, b.count));
  const float spread = __fmul_rn(__fmul_rn(__fmul_rn(gap, gap), b.count), a.count);
  return {__fmul_rn(sum, share), a.squares + fmaf(spread, share, b.squares), a.count + b.count};
}

// Neighbouring threads are the turns, and the first gets the result.
__device__ __forceinline__ Moments across_turns(Moments own) {
#pragma unroll
  for (int offset = kTurns / 2; offset > 0; offset /= 2) {
    const auto above = [&](float x) { return __shfl_down_sync(kAllLanes, x, offset); };
    own = merged<false>(own, {above(own.mean), above(own.squares), above(own.count)});
  }
  return own;
}

}  // namespace

EPIFUSE_KERNEL(channel_moments, 0, Statistics, __launch_bounds__(kBlock, 2)) {
  constexpr int kAhead = 4;
  __shared__ float all_means[kWays * kTurns][kTile + 1], all_squares[kWays * kTurns][kTile + 1], counts[kWays * kTurns];
  const int column = threadIdx.x % (kTile / kVector) * kVector, sum = threadIdx.x / (kTile / kVector);
  const int part = blockIdx.y, step = kWays * kTurns * p.parts, end = ((p.rows - 1) / step + 1) * step;
  const Element* x = static_cast<const Element*>(p.x) + min(blockIdx.x * kTile + column, p.channels - kVector);
  float means[kVector] = {}, squares[kVector] = {}, count = 0;
  for (int first = (sum / kTurns * p.parts + part) * kTurns + sum % kTurns; first < end; first += kAhead * step) {
    uint4 loaded[kAhead] = {};
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead) {
      const int row = first + ahead * step;
      if (row < p.rows) loaded[ahead] = __ldg(reinterpret_cast<const uint4*>(x + row * p.channels));
    }
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead) {
      if (first + ahead * step >= end) break;
      const float weight = first + ahead * step < p.rows ? 1 : 0;  // eager takes a zero there, which may give NaN
      count += weight;
      const float share = weight == 0 ? 0 : __frcp_rn(count);
      float values[kVector];
      Vector<Element, kVector>::of(loaded[ahead]).widen_to(values);
#pragma unroll
      for (int at = 0; at < kVector; ++at) {
        const float gap = values[at] - means[at];
        means[at] = fmaf(gap, share, means[at]);
        squares[at] = fmaf(__fmul_rn(gap, values[at] - means[at]), weight, squares[at]);
      }
    }
  }
#pragma unroll
  for (int at = 0; at < kVector; ++at) {
    all_means[sum][column + at] = means[at];
    all_squares[sum][column + at] = squares[at];
  }
  if (column == 0) counts[sum] = count;
  __syncthreads();
  for (int own = threadIdx.x / kTurns; own < kTile; own += kBlock / kTurns) {
    const auto of_way = [&](int way) {
      const int place = way * kTurns + threadIdx.x % kTurns;
      return Moments{all_means[place][own], all_squares[place][own], counts[place]};
    };
    Moments found = of_way(0);
#pragma unroll
    for (int way = 1; way < kWays; ++way) found = merged<true>(found, of_way(way));
    found = across_turns(found);
    const int channel = blockIdx.x * kTile + own;
    if (threadIdx.x % kTurns == 0 && channel < p.channels) p.partial[channel * p.parts + part] = found;
  }
}

// kTurns threads for each channel.
EPIFUSE_KERNEL(channel_statistics, 0, Statistics, __launch_bounds__(kTurns* kVector)) {
  const int channel = blockIdx.x * kVector + threadIdx.x / kTurns, turn = threadIdx.x % kTurns;
  const Moments* parts = p.partial + channel * p.parts;
  Moments found{};
  for (int part = turn; part < p.parts; part += kTurns) found = merged<false>(found, parts[part]);
  found = p.parts == 1 ? parts[0] : across_turns(found);
  if (turn > 0) return;
  const float variance = __fdiv_rn(found.squares, found.count), kept = 1 - p.momentum;
  p.results[0][channel] = found.mean;
  p.results[1][channel] = variance;
  p.results[2][channel] = fmaf(found.mean, p.momentum, __fmul_rn(kept, p.running[0][channel]));
  p.results[3][channel] = fmaf(__fmul_rn(variance, p.unbiasing), p.momentum, __fmul_rn(kept, p.running[1][channel]));
}

}  // namespace epifuse::cuda
