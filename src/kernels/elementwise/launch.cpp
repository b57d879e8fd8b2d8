// Chooses a GPU kernel for a walk, and works out its parameters.
#include "driver/prebuilt.hpp"
#include "kernels/elementwise/kernels.hpp"
#include "kernels/elementwise/parameters.hpp"

namespace epifuse::cuda {
namespace {

void launch_flat(const Walk& walk, const Context& context) {
  static Prebuilt kernel("elementwise/flat", "activate_flat");
  const FlatParameters p{walk.data[kX], walk.data[kOut], static_cast<unsigned>(walk.shape[0])};
  kernel.launch(walk.dtype, static_cast<int>(walk.epilogue.activation),
                {{blocks_for(p.size, kElementwiseBlock * kVectorBytes / size_of(walk.dtype))}, {kElementwiseBlock}}, p,
                context);
}

}  // namespace

void elementwise(const Walk& walk, const ThreadPlan& plan, const Context& context) {
  if (plan.flat) return launch_flat(walk, context);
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
  static Prebuilt forward("elementwise/gpu", "elementwise_forward"),
      backward("elementwise/gpu", "elementwise_backward");
  (walk.data[kGradOut] == nullptr ? forward : backward)
      .launch(walk.dtype, (walk.gated() ? 1 : 0) + (plan.width == 1 ? 0 : 2),
              {{blocks_for(plan.threads, kElementwiseBlock)}, {kElementwiseBlock}}, p, context);
}

}  // namespace epifuse::cuda
