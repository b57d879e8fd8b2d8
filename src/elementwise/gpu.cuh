// The GPU kernels. A thread finds its first element once, then steps by a constant (walk.hpp, ThreadPlan).
#pragma once

#include <bit>

#include "activations/epilogue.hpp"
#include "core/launch.cuh"
#include "core/vector.cuh"
#include "elementwise/flat.cuh"
#include "elementwise/kernels.hpp"

namespace epifuse::cuda {

// Division of numbers below 2^31 by a constant, as a multiply and a shift.
struct Divisor {
  std::uint32_t value, multiplier, shift;

  static Divisor of(std::int64_t by) {
    const auto value = static_cast<std::uint64_t>(by);
    const auto shift = static_cast<std::uint32_t>(std::bit_width(value - 1));
    const std::uint64_t multiplier = (((std::uint64_t{1} << shift) - value) << 32) / value + 1;
    return {static_cast<std::uint32_t>(value), static_cast<std::uint32_t>(multiplier), shift};
  }

  __device__ std::uint32_t quotient(std::uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

struct ElementwiseParameters {
  Walk walk;  // its innermost stride is that of a whole vector
  Divisor digits[Walk::kMaxAxes];
  std::int64_t steps[kSlots];
  std::int64_t whole_steps;  // every thread takes this many,
  std::uint32_t longer;      // and those with a digit below this take one more
  std::uint32_t threads;
  int step_axis;
  bool vector_biases;
  float* partial;
};

template <class T, int kWidth, int kUsedSlots>
struct Cursor {
  using Vec = Vector<T, kWidth>;

  const ElementwiseParameters& p;
  T* at[kUsedSlots];
  std::int64_t steps_left = 0;
  std::uint32_t channel = 0;

  __device__ __forceinline__ Cursor(const ElementwiseParameters& parameters, std::uint32_t thread) : p(parameters) {
#pragma unroll
    for (int slot = 0; slot < kUsedSlots; ++slot) at[slot] = static_cast<T*>(p.walk.data[slot]);
#pragma unroll 1
    for (int axis = p.walk.rank - 1; axis >= 0; --axis) {
      const std::uint32_t rest = p.digits[axis].quotient(thread), digit = thread - rest * p.digits[axis].value;
      thread = rest;
#pragma unroll
      for (int slot = 0; slot < kUsedSlots; ++slot) at[slot] += digit * p.walk.strides[axis][slot];
      if (axis == p.walk.channel_axis) channel = digit;
      if (axis == p.step_axis) steps_left = p.whole_steps + (digit < p.longer);
    }
  }

  __device__ __forceinline__ bool spans_channels() const { return p.walk.channel_axis == p.walk.rank - 1; }

  // A missing bias is -0, which changes no sum.
  __device__ __forceinline__ Vec bias(const Scalars& scalars) const {
    const T* from = static_cast<const T*>(scalars.data);
    if (from != nullptr && p.vector_biases) return Vec::load(from + std::int64_t{channel} * kWidth);
    float floats[kWidth];
    if (from != nullptr && spans_channels()) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) floats[i] = widen(from[(std::int64_t{channel} * kWidth + i) * scalars.stride]);
    } else {
      const float one = from != nullptr ? widen(from[channel * scalars.stride]) : -0.F;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) floats[i] = one;
    }
    return Vec::from(floats);
  }

  template <int kBatch>
  __device__ __forceinline__ void read(Slot slot, Vec (&batch)[kBatch]) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, at[slot] += p.steps[slot]) {
      if (i < steps_left) batch[i] = Vec::load(at[slot]);
    }
  }

  __device__ __forceinline__ void write(Slot slot, const Vec& vector) {
    if (p.walk.data[slot] != nullptr) vector.store(at[slot]);
    at[slot] += p.steps[slot];
  }
};

// The scalar kernels take any activation on the value side.
template <int kWidth>
using ValuesFor = std::conditional_t<kWidth == 1, activations::All, activations::FastValues>;

template <class T, int kWidth, bool kGated>
__global__ __launch_bounds__(kElementwiseBlock,
                             8) void elementwise_forward(const __grid_constant__ ElementwiseParameters p) {
  using Vec = Vector<T, kWidth>;
  constexpr int kBatch = batch_of(kGated);
  const std::uint32_t thread = blockIdx.x * kElementwiseBlock + threadIdx.x;
  if (thread >= p.threads) return;
  Cursor<T, kWidth, kOut + 1> cursor(p, thread);

  while (cursor.steps_left > 0) {
    Vec xs[kBatch], values[kBatch];
    cursor.read(kX, xs);
    if constexpr (kGated) cursor.read(kValue, values);
    const Vec bias = cursor.bias(p.walk.bias), value_bias = kGated ? cursor.bias(p.walk.value_bias) : bias;
#pragma unroll 1
    for (int i = 0; i < kBatch && i < cursor.steps_left; ++i) {
      Vec x = pop(xs), value;
      x += bias;
      if constexpr (kGated) value = pop(values), value += value_bias;
      epilogue_forward<kGated, ValuesFor<kWidth>>(p.walk.epilogue, x.lanes, value.lanes);
      cursor.write(kOut, x);
    }
    cursor.steps_left -= kBatch;
  }
}

template <int kWidth>
__device__ __forceinline__ void leave_sums(float* partial, std::int64_t thread, bool spans_channels,
                                           const float (&sums)[kWidth]) {
  if (kWidth > 1 && spans_channels) {
#pragma unroll
    for (int i = 0; i + 3 < kWidth; i += 4) {
      *reinterpret_cast<float4*>(partial + thread * kWidth + i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
  } else {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) total += sums[i];
    partial[thread] = total;
  }
}

// Its threads are few and long-lived when they sum, so each fetches its next batch while it works on this one.
template <class T, int kWidth, bool kGated>
__global__ __launch_bounds__(kElementwiseBlock, kBackwardBlocksPerProcessor) void elementwise_backward(
    const __grid_constant__ ElementwiseParameters p) {
  using Vec = Vector<T, kWidth>;
  constexpr int kBatch = batch_of(kGated);
  const std::uint32_t thread = blockIdx.x * kElementwiseBlock + threadIdx.x;
  if (thread >= p.threads) return;
  Cursor<T, kWidth, kSlots> cursor(p, thread);

  struct {
    Vec xs[kBatch], values[kBatch], grads[kBatch];
  } next;
  const auto fetch = [&] {
    cursor.read(kX, next.xs);
    cursor.read(kGradOut, next.grads);
    if constexpr (kGated) cursor.read(kValue, next.values);
  };
  fetch();
  const Vec bias = cursor.bias(p.walk.bias), value_bias = kGated ? cursor.bias(p.walk.value_bias) : bias;
  float sums[kWidth] = {}, value_sums[kWidth] = {};

  const auto pull_back_all = [&]<class Values, class Gates>(Values, Gates, const Epilogue& epilogue) {
    while (cursor.steps_left > 0) {
      auto batch = next;
      const int size = cursor.steps_left < kBatch ? cursor.steps_left : kBatch;
      cursor.steps_left -= kBatch;
      fetch();
#pragma unroll 1
      for (int i = 0; i < size; ++i) {
        Vec x = pop(batch.xs), value, out;
        x += bias;
        if constexpr (kGated) value = pop(batch.values), value += value_bias;
        float grad_x[kWidth], grad_value[kWidth];
        pop(batch.grads).widen_to(grad_x);
        epilogue_backward<kGated, Values, Gates>(epilogue, x.lanes, value.lanes, p.walk.data[kOut] != nullptr,
                                                 out.lanes, grad_x, grad_value);
        cursor.write(kOut, out);
        cursor.write(kGradX, Vec::from(grad_x));
        if constexpr (kGated) cursor.write(kGradValue, Vec::from(grad_value));
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          sums[j] += grad_x[j];
          if constexpr (kGated) value_sums[j] += grad_value[j];
        }
      }
    }
  };
  // So few warps hide branches badly, so the commonest epilogue gets a loop with none.
  const Epilogue& epilogue = p.walk.epilogue;
  using activations::Silu;
  if (kWidth > 1 && epilogue.activation == kActivation<Silu> && epilogue.value_activation == Activation{} &&
      !clamps(epilogue)) {
    pull_back_all(Chosen<activations::Identity>{}, Chosen<Silu>{}, {});
  } else {
    pull_back_all(ValuesFor<kWidth>{}, activations::All{}, epilogue);
  }

  if (!p.walk.sums) return;
  leave_sums(p.partial, thread, cursor.spans_channels(), sums);
  if constexpr (kGated) leave_sums(p.partial, std::int64_t{p.threads} + thread, cursor.spans_channels(), value_sums);
}

template <class T, int kWidth>
auto elementwise_kernel(const Walk& walk) {
  if (walk.data[kGradOut] == nullptr) {
    return walk.gated() ? elementwise_forward<T, kWidth, true> : elementwise_forward<T, kWidth, false>;
  }
  return walk.gated() ? elementwise_backward<T, kWidth, true> : elementwise_backward<T, kWidth, false>;
}

template <class T>
void elementwise(const Walk& walk, const ThreadPlan& plan, const Context& context) {
  if (plan.flat) return launch_flat<T>(activations::All{}, walk, context);
  const int last = walk.rank - 1;
  const std::int64_t lanes = plan.digits[plan.step_axis];
  const std::int64_t length = walk.shape[plan.step_axis] / (plan.step_axis == last ? plan.width : 1);
  const auto whole = [](const Scalars& bias) {
    return bias.data == nullptr || (bias.stride == 1 && aligned(bias.data, kVectorBytes));
  };
  ElementwiseParameters p{.walk = walk,
                          .whole_steps = length / lanes,
                          .longer = static_cast<std::uint32_t>(length % lanes),
                          .threads = static_cast<std::uint32_t>(plan.threads),
                          .step_axis = plan.step_axis,
                          .vector_biases = walk.channel_axis == last && whole(walk.bias) && whole(walk.value_bias),
                          .partial = static_cast<float*>(context.workspace)};
  for (int axis = 0; axis <= last; ++axis) p.digits[axis] = Divisor::of(plan.digits[axis]);
  for (int slot = 0; slot < kSlots; ++slot) {
    p.walk.strides[last][slot] *= plan.width;
    p.steps[slot] = lanes * p.walk.strides[plan.step_axis][slot];
  }
  const auto kernel =
      plan.width == 1 ? elementwise_kernel<T, 1>(walk) : elementwise_kernel<T, kVectorBytes / sizeof(T)>(walk);
  launch(kernel, context, blocks_for(plan.threads, kElementwiseBlock), kElementwiseBlock, p);
}

}  // namespace epifuse::cuda
