// The order in which an elementwise call visits memory. Pure host logic, shared by the GPU and CPU kernels.
#pragma once

#include "core/device.hpp"
#include "core/views.hpp"
#include "epifuse/elementwise.hpp"

namespace epifuse {

enum Slot : std::uint8_t { kX, kValue, kOut, kGradOut, kGradX, kGradValue, kSlots };

// The operands' axes, sorted outermost first and merged where every operand allows it.
// There is always an axis other than the channel axis.
struct Walk {
  static constexpr int kMaxAxes = kMaxRank + 1;

  void* data[kSlots]{};
  std::int64_t shape[kMaxAxes]{};
  std::int64_t strides[kMaxAxes][kSlots]{};
  int rank = 0;
  int channel_axis = -1;  // where biases or their gradients lie, if there are any
  Scalars bias, value_bias;
  Epilogue epilogue;
  DType dtype = DType::float32;
  bool sums = false;  // whether a bias gradient is wanted

  [[nodiscard]] EPIFUSE_INLINE bool gated() const { return data[kValue] != nullptr; }
};

// For a call with at least one element. A forward call is a backward one with no gradients.
Walk plan_walk(const ElementwiseBackward& call);

inline constexpr int kVectorBytes = 16;
inline constexpr int kElementwiseBlock = 128;
inline constexpr int kBackwardBlocksPerProcessor = 4;

// How many vectors of each operand a thread loads before it computes.
EPIFUSE_INLINE constexpr int batch_of(bool gated) { return gated ? 2 : 4; }

// How GPU threads share a walk. A thread's number is written in the digits `digits`, one per axis. It starts there,
// and moves only along `step_axis`, by that axis's digit count, so its channels never change.
struct ThreadPlan {
  std::int64_t digits[Walk::kMaxAxes]{};
  std::int64_t threads = 1;
  int step_axis = 0;
  int width = 1;      // elements per access; the innermost axis is counted in these
  bool flat = false;  // whether flat.cu takes it, and needs none of the rest

  // Each thread leaves its bias sums in a float [outer, channels, inner].
  std::int64_t outer = 1, inner = 1;
};

ThreadPlan plan_threads(const Walk& walk, const Gpu& gpu);

// The CPU cuts a walk into tasks of whole blocks along the innermost axis. Each task has its own row of bias sums.
struct TaskPlan {
  static constexpr int kBlock = 4096;
  std::int64_t blocks_per_row = 0, blocks = 0, tasks = 0;
};

TaskPlan plan_tasks(const Walk& walk);

}  // namespace epifuse
