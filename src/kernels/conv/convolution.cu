// The depthwise convolution, forward and backward. A thread owns one channel and slides a window of registers along
// time, so each value is loaded and normalised once. The next chunk is fetched while this one is worked on.
#include "core/kernel.cuh"
#include "kernels/conv/plan.hpp"

namespace epifuse::conv {
namespace {

// kSteps values of one channel from `first` on. Outside the sequence they are zero.
template <class T, int kSteps>
struct Chunk {
  T values[kSteps];

  __device__ __forceinline__ void fetch(const T* sequence, std::int64_t stride, int first, int length) {
    const T* from = sequence + first * stride;
    if (first >= 0 && first + kSteps <= length) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i, from += stride) values[i] = *from;
    } else {
#pragma unroll
      for (int i = 0; i < kSteps; ++i, from += stride)
        values[i] = static_cast<unsigned>(first + i) < length ? *from : T{};
    }
  }
};

// A chunk of x with its rows' statistics. Lane i holds those of step i.
template <class X, int kSteps>
struct Input {
  Chunk<X, kSteps> x;
  float2 statistics;

  __device__ __forceinline__ void fetch(const Problem& p, std::int64_t batch, int channel, int first) {
    x.fetch(p.x.at<X>(batch, 0) + channel, p.x.time_stride, first, p.length);
    const int time = first + threadIdx.x % 32 % kSteps;
    statistics = {0.F, 1.F};
    if (p.statistics != nullptr && static_cast<unsigned>(time) < p.length) {
      statistics = reinterpret_cast<const float2*>(p.statistics)[batch * p.length + time];
    }
  }

  __device__ __forceinline__ float standardised(int step) const {
    return (widen(x.values[step]) - __shfl_sync(kAllLanes, statistics.x, step)) *
           __shfl_sync(kAllLanes, statistics.y, step);
  }
};

// One thread's parameters. The taps are centred in kMaxTaps.
template <class T>
struct Channel {
  int index;
  bool real;  // threads past the last channel repeat it, since the warp shuffles
  float taps[kMaxTaps], gain, shift;

  __device__ __forceinline__ explicit Channel(const Problem& p) {
    const int wanted = blockIdx.x * kBlock + threadIdx.x;
    real = wanted < p.channels;
    index = real ? wanted : p.channels - 1;
    gain = p.norm_weight.get(index, 0, 1.F);
    shift = p.norm_bias.get(index, 0, -0.F);  // adding 0.0 would turn -0.0 into it
    with_element(p.weight.dtype, [&](auto stored) {
      const auto* centre =
          static_cast<const decltype(stored)*>(p.weight.data) + index * p.weight.stride + p.reach * p.tap_stride;
#pragma unroll
      for (int d = -kReach; d <= kReach; ++d) {
        taps[kReach + d] = abs(d) <= p.reach ? round_to<T>(widen(centre[d * p.tap_stride])) : 0.F;
      }
    });
  }

  __device__ __forceinline__ float normed(float standardised) const { return round_to<T>(standardised * gain + shift); }

  template <int kSteps>
  __device__ __forceinline__ void store(const Sequences& to, std::int64_t batch, int first, int length,
                                        const float (&values)[kSteps]) const {
    if (!real) return;
    T* at = to.at<T>(batch, first) + index;
    if (first + kSteps <= length) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i, at += to.time_stride) *at = narrow<T>(values[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kSteps; ++i, at += to.time_stride) {
        if (first + i < length) *at = narrow<T>(values[i]);
      }
    }
  }
};

// In PyTorch's order. Taps that the kernel lacks are skipped, not multiplied by zero, which would spread a NaN too far.
template <class Body>
__device__ __forceinline__ void for_each_tap(int reach, Body body) {
  if (reach == kReach) {  // the common size, with no branches between its taps
#pragma unroll
    for (int d = -kReach; d <= kReach; ++d) body(d);
    return;
  }
#pragma unroll
  for (int d = -kReach; d <= kReach; ++d) {
    if (abs(d) <= reach) body(d);
  }
}

// Calls body(d, i) for tap d of step i. Near a sequence's ends it leaves out those for which is_inside(d, i) is false:
// PyTorch skips the padding, and an infinite tap times zero would be NaN.
template <int kSteps, class Test, class Body>
__device__ __forceinline__ void for_each_term(const Problem& p, int time, Test is_inside, Body body) {
  if (time >= p.reach && time + kSteps + p.reach <= p.length) {
    for_each_tap(p.reach, [&](int d) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) body(d, i);
    });
    return;
  }
#pragma unroll
  for (int d = -kReach; d <= kReach; ++d) {
    if (abs(d) > p.reach) continue;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (is_inside(d, i)) body(d, i);
    }
  }
}

// Calls body(batch, begin, end) for each part of a sequence in this block's slice.
template <int kSteps, class Body>
__device__ __forceinline__ void for_each_stretch(const Slicing& s, Body body) {
  const std::int64_t first = blockIdx.y * s.chunks_per_slice;
  std::int64_t batch = first / s.chunks_per_sequence, left = min(s.chunks_per_slice, s.chunks - first);
  for (int chunk = first - batch * s.chunks_per_sequence; left > 0; chunk = 0, ++batch) {
    const int count = min(left, std::int64_t{s.chunks_per_sequence - chunk});
    body(batch, chunk * kSteps, (chunk + count) * kSteps);
    left -= count;
  }
}

// Entry kReach + i is the value at step i of the chunk being worked on.
template <int kSteps>
struct Window {
  static constexpr int kHistory = 2 * kReach;
  static constexpr int kWarmUp = ceil_div(kHistory, kSteps) * kSteps;  // steps taken to fill it

  float values[kHistory + kSteps] = {};

  template <class Fresh>
  __device__ __forceinline__ void slide(Fresh fresh) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) values[i] = values[i + kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) values[kHistory + i] = fresh(i);
  }

  __device__ __forceinline__ float operator[](int step) const { return values[kReach + step]; }
};

template <class X, class T>
__device__ __forceinline__ void convolve(const Problem& p) {
  constexpr int kSteps = kForwardPace.steps;
  const Channel<T> channel(p);
  const float bias = round_to<T>(p.bias.get(channel.index));

  for_each_stretch<kSteps>(p.slicing, [&](std::int64_t batch, int begin, int end) {
    Window<kSteps> window;
    Input<X, kSteps> input;
    input.fetch(p, batch, channel.index, begin - window.kWarmUp + kReach);
#pragma unroll 1
    for (int time = begin - window.kWarmUp; time < end; time += kSteps) {
      const int ahead = time + kReach;
      window.slide([&](int i) { return channel.normed(input.standardised(i)); });
      if (time + kSteps < end) input.fetch(p, batch, channel.index, ahead + kSteps);
      if (time < begin) continue;

      float sums[kSteps];
#pragma unroll
      for (float& sum : sums) sum = bias;
      for_each_term<kSteps>(
          p, time, [&](int d, int i) { return static_cast<unsigned>(time + i + d) < p.length; },
          [&](int d, int i) { sums[i] += channel.taps[kReach + d] * window[i + d]; });
      channel.store(p.out, batch, time, p.length, sums);
    }
  });
}

// One window of the result's gradient serves both the input's gradient and the taps'.
template <class X, class T>
__device__ __forceinline__ void convolve_backward(const Problem& p) {
  constexpr int kSteps = kBackwardPace.steps;
  const Channel<T> channel(p);
  float totals[kFirstTapSum] = {}, tap_totals[kMaxTaps] = {};

  for_each_stretch<kSteps>(p.slicing, [&](std::int64_t batch, int begin, int end) {
    Window<kSteps> window;
    Chunk<T, kSteps> grads;
    Input<X, kSteps> input;
    const T* grad_out = p.out.at<T>(batch, 0) + channel.index;
    grads.fetch(grad_out, p.out.time_stride, begin - window.kWarmUp + kReach, p.length);
    input.fetch(p, batch, channel.index, begin);
#pragma unroll 1
    for (int time = begin - window.kWarmUp; time < end; time += kSteps) {
      const bool more = time + kSteps < end;
      window.slide([&](int i) { return widen(grads.values[i]); });
      if (more) grads.fetch(grad_out, p.out.time_stride, time + kReach + kSteps, p.length);
      if (time < begin) continue;

      float standardised[kSteps], normed[kSteps], grad_normed[kSteps] = {};
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        standardised[i] = input.standardised(i);
        normed[i] = channel.normed(standardised[i]);
      }
      if (more) input.fetch(p, batch, channel.index, time + kSteps);
      for_each_term<kSteps>(
          p, time, [&](int d, int i) { return time + i < p.length && static_cast<unsigned>(time + i - d) < p.length; },
          [&](int d, int i) {
            grad_normed[i] += channel.taps[kReach + d] * window[i - d];
            tap_totals[kReach + d] += normed[i] * window[i - d];
          });
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (time + i >= p.length) continue;
        totals[kBiasSum] += window[i];
        totals[kNormWeightSum] += grad_normed[i] * standardised[i];
        totals[kNormBiasSum] += grad_normed[i];
        grad_normed[i] *= channel.gain;
      }
      if (p.grad_normed.data != nullptr) channel.store(p.grad_normed, batch, time, p.length, grad_normed);
    }
  });

  if (!channel.real) return;
  const auto leave = [&](int row, float total) {
    p.partial[(std::int64_t{row} * gridDim.y + blockIdx.y) * p.channels + channel.index] = total;
  };
#pragma unroll
  for (int row = 0; row < kFirstTapSum; ++row) leave(row, totals[row]);
  for_each_tap(p.reach, [&](int d) { leave(kFirstTapSum + p.reach + d, tap_totals[kReach + d]); });
}

}  // namespace

// Variant 1 takes a float32 x.
#define EPIFUSE_CONVOLUTIONS(variant, X)                                                                    \
  EPIFUSE_KERNEL(convolution, variant, Problem, __launch_bounds__(kBlock, kForwardPace.blocks)) {           \
    convolve<X, Element>(p);                                                                                \
  }                                                                                                         \
  EPIFUSE_KERNEL(convolution_backward, variant, Problem, __launch_bounds__(kBlock, kBackwardPace.blocks)) { \
    convolve_backward<X, Element>(p);                                                                       \
  }

EPIFUSE_CONVOLUTIONS(0, Element)
#if EPIFUSE_ELEMENT_BITS == 16
EPIFUSE_CONVOLUTIONS(1, float)
#endif

}  // namespace epifuse::conv
