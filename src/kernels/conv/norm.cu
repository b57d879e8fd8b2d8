// The parts of the norm that span a row: its statistics, and its backward. A warp takes a row in two passes, and the
// second finds it in cache.
#include "core/kernel.cuh"
#include "kernels/conv/plan.hpp"

namespace epifuse::conv {
namespace {

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Run {
  T values[kWidth];

  static __device__ Run load(const T* from) { return *reinterpret_cast<const Run*>(from); }
  __device__ float operator[](int i) const { return widen(values[i]); }
};

__device__ float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

struct Row {
  std::int64_t index, batch, time;

  __device__ explicit Row(const Problem& p)
      : index(std::int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / 32),
        batch(index / p.length),
        time(index - batch * p.length) {}
};

template <int kWidth, class Body>
__device__ __forceinline__ void for_each_run(int channels, Body body) {
#pragma unroll 4
  for (int channel = threadIdx.x % 32 * kWidth; channel < channels; channel += 32 * kWidth) body(channel);
}

template <class X, int kWidth>
__device__ __forceinline__ void statistics(const Problem& p) {
  const Row row(p);
  if (row.batch >= p.batches) return;
  const X* x = p.x.at<X>(row.batch, row.time);
  const auto average = [&](auto term) {
    float total = 0;
    for_each_run<kWidth>(p.channels, [&](int channel) {
      const auto run = Run<X, kWidth>::load(x + channel);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) total += term(run[i]);
    });
    return warp_sum(total) / p.channels;
  };
  const float mean = p.norm == Norm::layer ? average([](float value) { return value; }) : 0.F;
  const float variance = average([=](float value) { return (value - mean) * (value - mean); });
  if (threadIdx.x % 32 == 0) reinterpret_cast<float2*>(p.statistics)[row.index] = {mean, rsqrtf(variance + p.eps)};
}

// grad_normed already holds the norm's gain.
template <class X, class T, int kWidth>
__device__ __forceinline__ void backward(const Problem& p) {
  const Row row(p);
  if (row.batch >= p.batches) return;
  const X* x = p.x.at<X>(row.batch, row.time);
  const T* grad = p.grad_normed.at<T>(row.batch, row.time);
  const X* residual = p.grad_residual.data != nullptr ? p.grad_residual.at<X>(row.batch, row.time) : nullptr;
  X* grad_x = p.grad_x.at<X>(row.batch, row.time);
  const bool norms = p.norm != Norm::none;
  const float2 statistics = norms ? reinterpret_cast<const float2*>(p.statistics)[row.index] : float2{0.F, 1.F};
  const float mean = statistics.x, scale = statistics.y;

  float along_ones = 0, along_x = 0;
  if (norms) {
    for_each_run<kWidth>(p.channels, [&](int channel) {
      const auto xs = Run<X, kWidth>::load(x + channel);
      const auto grads = Run<T, kWidth>::load(grad + channel);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) along_ones += grads[i], along_x += grads[i] * (xs[i] - mean);
    });
    along_ones = p.norm == Norm::layer ? warp_sum(along_ones) / p.channels : 0.F;
    along_x = warp_sum(along_x) / p.channels * scale * scale;
  }

  for_each_run<kWidth>(p.channels, [&](int channel) {
    const auto grads = Run<T, kWidth>::load(grad + channel);
    const auto xs = norms ? Run<X, kWidth>::load(x + channel) : Run<X, kWidth>{};
    auto result = residual != nullptr ? Run<X, kWidth>::load(residual + channel) : Run<X, kWidth>{};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      result.values[i] = narrow<X>(result[i] + scale * (grads[i] - along_ones - (xs[i] - mean) * along_x));
    }
    *reinterpret_cast<Run<X, kWidth>*>(grad_x + channel) = result;
  });
}

}  // namespace

#define EPIFUSE_BY_ROWS(name, variant) EPIFUSE_KERNEL(name, variant, Problem, __launch_bounds__(32 * kRowsPerBlock))

// Odd variants move whole vectors, and those from 2 on take a float32 x.
EPIFUSE_BY_ROWS(norm_statistics, 0) { statistics<Element, 1>(p); }
EPIFUSE_BY_ROWS(norm_statistics, 1) { statistics<Element, kWide>(p); }
EPIFUSE_BY_ROWS(norm_backward, 0) { backward<Element, Element, 1>(p); }
EPIFUSE_BY_ROWS(norm_backward, 1) { backward<Element, Element, kWide>(p); }
#if EPIFUSE_ELEMENT_BITS == 16
EPIFUSE_BY_ROWS(norm_backward, 2) { backward<float, Element, 1>(p); }
EPIFUSE_BY_ROWS(norm_backward, 3) { backward<float, Element, kWide>(p); }
#endif

}  // namespace epifuse::conv
