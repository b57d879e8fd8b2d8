// The GPU kernels. A thread finds its first element once, then steps by a constant (walk.hpp, ThreadPlan).
#include "core/kernel.cuh"
#include "core/vector.cuh"
#include "kernels/activations/epilogue.hpp"
#include "kernels/elementwise/parameters.hpp"

namespace epifuse::cuda {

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
__device__ __forceinline__ void forward(const ElementwiseParameters& p) {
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
__device__ __forceinline__ void backward(const ElementwiseParameters& p) {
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

#define EPIFUSE_ELEMENTWISE(variant, width, gated)                                                               \
  EPIFUSE_KERNEL(elementwise_forward, variant, ElementwiseParameters, __launch_bounds__(kElementwiseBlock, 8)) { \
    forward<Element, width, gated>(p);                                                                           \
  }                                                                                                              \
  EPIFUSE_KERNEL(elementwise_backward, variant, ElementwiseParameters,                                           \
                 __launch_bounds__(kElementwiseBlock, kBackwardBlocksPerProcessor)) {                            \
    backward<Element, width, gated>(p);                                                                          \
  }

EPIFUSE_ELEMENTWISE(0, 1, false)
EPIFUSE_ELEMENTWISE(1, 1, true)
EPIFUSE_ELEMENTWISE(2, kVectorBytes / sizeof(Element), false)
EPIFUSE_ELEMENTWISE(3, kVectorBytes / sizeof(Element), true)

}  // namespace epifuse::cuda
