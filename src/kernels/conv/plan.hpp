// What the kernels of norm_conv1d are given, and how they share the work.
#pragma once

#include "core/device.hpp"
#include "core/views.hpp"
#include "epifuse/norm_conv1d.hpp"

namespace epifuse::conv {

inline constexpr int kMaxTaps = 31, kReach = kMaxTaps / 2;
inline constexpr int kBlock = 128;                  // channels, one to a thread
inline constexpr int kRowsPerBlock = 4, kWide = 8;  // of the norm's kernels: a warp to a row, and a thread's channels

// A thread takes `steps` time steps at once. `blocks` fit on a processor, given the registers that this needs.
struct Pace {
  int steps, blocks;
};

inline constexpr Pace kForwardPace = {16, 4}, kBackwardPace = {8, 3};

// The chunks of all sequences, end to end, are cut into equal slices: one wave of blocks.
struct Slicing {
  int chunks_per_sequence;
  std::int64_t chunks, chunks_per_slice;
  int slices;
};

Slicing plan_slices(const View& x, Pace pace, const Gpu& gpu);

// A [B, T, C] operand with contiguous channels.
struct Sequences {
  void* data = nullptr;
  std::int64_t batch_stride = 0, time_stride = 0;

  Sequences() = default;
  explicit Sequences(const View& view)
      : data(view ? view.data : nullptr), batch_stride(view.strides[0]), time_stride(view.strides[1]) {}

  template <class T>
  [[nodiscard]] EPIFUSE_INLINE T* at(std::int64_t batch, std::int64_t time) const {
    return static_cast<T*>(data) + batch * batch_stride + time * time_stride;
  }
};

// The rows of partial sums that backward leaves for each slice: these three, then one for each tap.
enum Sum : std::uint8_t { kBiasSum, kNormWeightSum, kNormBiasSum, kFirstTapSum };

struct Problem {
  Sequences x, out;  // going backward, `out` is the result's gradient
  Sequences grad_normed, grad_residual, grad_x;
  Scalars weight, bias, norm_weight, norm_bias;
  std::int64_t tap_stride;
  float* statistics;
  float* partial;
  std::int64_t batches;
  int length, channels, reach;
  Norm norm;
  float eps;
  Slicing slicing;
};

}  // namespace epifuse::conv
