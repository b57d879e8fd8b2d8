#include "kernels/elementwise/walk.hpp"

#include <algorithm>

#include "kernels/activations/epilogue.hpp"

namespace epifuse {
namespace {

bool can_merge(const Walk& walk, int outer, const std::int64_t* inner_strides, std::int64_t inner_size) {
  for (int slot = 0; slot < kSlots; ++slot) {
    if (walk.strides[outer][slot] != inner_strides[slot] * inner_size) return false;
  }
  return true;
}

bool takes_vectors(const Walk& walk) {
  const int width = kVectorBytes / size_of(walk.dtype);
  const int last = walk.rank - 1;
  if (walk.shape[last] % width != 0 || !has_fast_value(walk.epilogue)) return false;
  for (int slot = 0; slot < kSlots; ++slot) {
    if (walk.data[slot] == nullptr) continue;
    if (!aligned(walk.data[slot], kVectorBytes) || walk.strides[last][slot] != 1) return false;
    for (int axis = 0; axis < last; ++axis) {
      if (walk.strides[axis][slot] % width != 0) return false;
    }
  }
  return true;
}

// With channels last, half the threads leave half the partial sums. On an H100 that gains 4% unless the derivative is
// as costly as GELU's, which loses 7%.
bool needs_few_threads(const Walk& walk) {
  using namespace activations;
  return walk.channel_axis == walk.rank - 1 &&
         visit(List<Identity, Relu, Silu, Softsign, Atan, SwooshL, SwooshR>{}, walk.epilogue.activation, [](auto) {});
}

}  // namespace

Walk plan_walk(const ElementwiseBackward& call) {
  const Elementwise& forward = call.forward;
  const View* views[kSlots] = {&forward.x,     &forward.value, &forward.out,
                               &call.grad_out, &call.grads.x,  &call.grads.value};
  Walk walk{.bias = Scalars(forward.bias),
            .value_bias = Scalars(forward.value_bias),
            .epilogue = forward.epilogue,
            .dtype = forward.x.dtype,
            .sums = call.grads.bias || call.grads.value_bias};
  for (int slot = 0; slot < kSlots; ++slot) walk.data[slot] = *views[slot] ? views[slot]->data : nullptr;
  const int channel = walk.sums || forward.bias || forward.value_bias ? forward.axis : -1;

  // Follow an output's layout: scattered writes cost more than scattered reads.
  const View& leader = call.grads.x ? call.grads.x : (forward.out ? forward.out : forward.x);
  const auto pace = [&](int axis) { return leader.shape[axis] == 1 ? INT64_MAX : leader.strides[axis]; };
  int order[kMaxRank] = {};
  for (int axis = 0; axis < leader.rank; ++axis) {
    int place = axis;
    for (; place > 0 && pace(order[place - 1]) < pace(axis); --place) order[place] = order[place - 1];
    order[place] = axis;
  }

  walk.rank = 1;
  walk.shape[0] = 1;  // stays only if no other axis can be stepped along
  for (int place = 0; place < leader.rank; ++place) {
    const int axis = order[place];
    const std::int64_t size = leader.shape[axis];
    if (size == 1 && axis != channel) continue;
    std::int64_t strides[kSlots] = {};
    for (int slot = 0; slot < kSlots; ++slot) strides[slot] = *views[slot] && size > 1 ? views[slot]->strides[axis] : 0;
    int last = walk.rank - 1;
    if (axis != channel && last != walk.channel_axis &&
        (walk.shape[last] == 1 || can_merge(walk, last, strides, size))) {
      walk.shape[last] *= size;
    } else {
      last = walk.rank++;
      walk.shape[last] = size;
      if (axis == channel) walk.channel_axis = last;
    }
    std::ranges::copy(strides, walk.strides[last]);
  }
  return walk;
}

ThreadPlan plan_threads(const Walk& walk, const Gpu& gpu) {
  ThreadPlan plan{.width = takes_vectors(walk) ? kVectorBytes / size_of(walk.dtype) : 1};
  plan.flat =
      walk.rank == 1 && plan.width > 1 && walk.shape[0] <= INT32_MAX && !walk.gated() && walk.data[kGradOut] == nullptr;
  const int last = walk.rank - 1;
  std::ranges::copy(walk.shape, plan.digits);
  plan.digits[last] /= plan.width;
  std::int64_t accesses = 1;
  for (int axis = 0; axis <= last; ++axis) {
    accesses *= plan.digits[axis];
    if (axis != walk.channel_axis && plan.digits[axis] > plan.digits[plan.step_axis]) plan.step_axis = axis;
  }

  std::int64_t& lanes = plan.digits[plan.step_axis];
  const std::int64_t length = lanes;
  const std::int64_t across = accesses / length;
  const std::int64_t resident = std::int64_t{gpu.processors} * kBackwardBlocksPerProcessor * kElementwiseBlock;
  // A small call spreads over as many threads as it can.
  if (accesses > resident) lanes = ceil_div(length, batch_of(walk.gated()));
  // One wave of long-lived threads leaves the fewest partial sums.
  const std::int64_t summing = plan.width > 1 && needs_few_threads(walk) ? resident / 2 : resident;
  const std::int64_t most_threads = walk.sums ? summing : std::int64_t{1} << 30;
  lanes = std::clamp<std::int64_t>(most_threads / across, 1, lanes);
  // A warp reads whole cache lines.
  if (plan.step_axis == last)
    lanes = std::min(length, walk.sums ? std::max<std::int64_t>(lanes / 32, 1) * 32 : ceil_div(lanes, 32) * 32);

  plan.threads = across * lanes;
  for (int axis = 0; axis <= last; ++axis) {
    if (axis != walk.channel_axis) (axis < walk.channel_axis ? plan.outer : plan.inner) *= plan.digits[axis];
  }
  return plan;
}

TaskPlan plan_tasks(const Walk& walk) {
  constexpr std::int64_t kElementsPerTask = 32768;  // less does not pay for waking a thread
  constexpr std::int64_t kMostSummingTasks = 128;
  const std::int64_t length = walk.shape[walk.rank - 1];
  std::int64_t rows = 1;
  for (int axis = 0; axis < walk.rank - 1; ++axis) rows *= walk.shape[axis];
  TaskPlan plan{.blocks_per_row = ceil_div(length, TaskPlan::kBlock)};
  plan.blocks = rows * plan.blocks_per_row;
  plan.tasks = ceil_div(rows * length, kElementsPerTask);
  if (walk.sums) plan.tasks = std::min(plan.tasks, kMostSummingTasks);
  return plan;
}

}  // namespace epifuse
