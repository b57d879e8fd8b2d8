// The API of norm_conv1d: checks, then its kernels in order.
#include <algorithm>

#include "core/checks.hpp"
#include "core/column_sums.hpp"
#include "core/launches.hpp"
#include "driver/prebuilt.hpp"
#include "kernels/conv/plan.hpp"

namespace epifuse {
namespace conv {
namespace {

void require_sequences(Operand operand, DType dtype, const View& x) {
  require_shape(operand, dtype, {x.shape[0], x.shape[1], x.shape[2]});
  if (count(x) > 0 && x.shape[2] > 1 && operand.view.strides[2] != 1) {
    refuse(Code::unsupported, "%s must have contiguous channels", operand.name);
  }
}

void allow_parameters(const NormConv1dParameters& parameters, const NormConv1d& call) {
  const std::int64_t channels = call.x.shape[2];
  allow_floats({"weight", parameters.weight}, {channels, call.parameters.weight.shape[1]});
  allow_floats({"bias", parameters.bias}, {channels});
  allow_floats({"norm_weight", parameters.norm_weight}, {channels});
  allow_floats({"norm_bias", parameters.norm_bias}, {channels});
  require(call.norm != Norm::none || !(parameters.norm_weight || parameters.norm_bias),
          "norm_weight and norm_bias need a norm");
}

// `result` is out, or its gradient.
Problem check(const NormConv1d& call, Operand result, Pace pace, const Context& context) {
  constexpr std::int64_t kMostPerAxis = std::int64_t{1} << 30;
  const View& x = call.x;
  const auto& [weight, bias, norm_weight, norm_bias] = call.parameters;
  require_floats({"x", x}, 3);
  require_floats({"weight", weight}, 2);
  require_floats(result, 3);
  require(x.shape[1] <= kMostPerAxis && x.shape[2] <= kMostPerAxis, "x is too large: T and C are limited to 2^30");
  require(x.dtype == DType::float32 || x.dtype == result.view.dtype, "x is %s, but must be float32 or %s",
          name_of(x.dtype), name_of(result.view.dtype));
  require(call.norm <= Norm::rms, "norm is unknown");
  require(weight.shape[1] % 2 == 1, "weight must have an odd number of taps");
  allow_parameters(call.parameters, call);
  require_sequences({"x", x}, x.dtype, x);
  require_sequences(result, result.view.dtype, x);
  if (call.norm != Norm::none) {
    const View& statistics = call.statistics;
    require_shape({"statistics", statistics}, DType::float32, {x.shape[0], x.shape[1], 2});
    require(count(x) == 0 || (statistics.strides[2] == 1 && aligned(statistics.data, 8) &&
                              (x.shape[1] == 1 || statistics.strides[1] == 2) &&
                              (x.shape[0] == 1 || statistics.strides[0] == 2 * x.shape[1])),
            "statistics must be dense and aligned to 8 bytes");
  }
  if (weight.shape[1] > kMaxTaps) refuse(Code::unsupported, "weight has more than %d taps", kMaxTaps);
  if (context.device == kCpu) refuse(Code::unsupported, "norm_conv1d has no CPU kernel");
  return {.x = Sequences(x),
          .out = Sequences(result.view),
          .grad_normed = {},
          .grad_residual = {},
          .grad_x = {},
          .weight = Scalars(weight),
          .bias = Scalars(bias),
          .norm_weight = Scalars(norm_weight),
          .norm_bias = Scalars(norm_bias),
          .tap_stride = weight.strides[1],
          .statistics = call.norm == Norm::none ? nullptr : static_cast<float*>(call.statistics.data),
          .partial = nullptr,
          .batches = x.shape[0],
          .length = static_cast<int>(x.shape[1]),
          .channels = static_cast<int>(x.shape[2]),
          .reach = static_cast<int>(weight.shape[1] / 2),
          .norm = call.norm,
          .eps = call.eps,
          .slicing = plan_slices(x, pace, gpu_of(context))};
}

void require_apart_from(const NormConv1d& call, std::initializer_list<Operand> outputs) {
  const auto& [weight, bias, norm_weight, norm_bias] = call.parameters;
  require_apart(
      outputs,
      {{"x", call.x}, {"weight", weight}, {"bias", bias}, {"norm_weight", norm_weight}, {"norm_bias", norm_bias}});
}

Problem check(const NormConv1d& call, const Context& context) {
  require(call.norm != Norm::none || !call.statistics, "statistics needs a norm");
  const Problem problem = check(call, {"out", call.out}, kForwardPace, context);
  require_apart_from(call, {{"out", call.out}, {"statistics", call.statistics}});
  return problem;
}

// The workspace holds the partial sums, then the gradient of the normalised input.
struct BackwardPlan {
  Problem problem;
  ColumnSums sums;
  std::size_t grad_normed_at = 0, bytes = 0;
  bool has_second_pass = false;  // else the gradient of the normalised input is x's own
};

BackwardPlan check(const NormConv1dBackward& call, const Context& context) {
  const View& x = call.forward.x;
  const NormConv1dParameters& grads = call.grads;
  require(call.forward.norm != Norm::none || !call.forward.statistics, "statistics needs a norm");
  BackwardPlan plan{check(call.forward, {"grad_out", call.grad_out}, kBackwardPace, context), {}};
  allow_parameters(grads, call.forward);
  if (call.grad_x) require_sequences({"grad_x", call.grad_x}, x.dtype, x);
  if (call.grad_residual) require_sequences({"grad_residual", call.grad_residual}, x.dtype, x);
  const std::initializer_list<Operand> outputs = {{"grad_x", call.grad_x},
                                                  {"grads.weight", grads.weight},
                                                  {"grads.bias", grads.bias},
                                                  {"grads.norm_weight", grads.norm_weight},
                                                  {"grads.norm_bias", grads.norm_bias}};
  require_apart_from(call.forward, outputs);
  require_apart(
      outputs,
      {{"grad_out", call.grad_out}, {"grad_residual", call.grad_residual}, {"statistics", call.forward.statistics}});

  plan.sums = {.outer = plan.problem.slicing.slices, .columns = x.shape[2]};
  for (const View* sum : {&grads.bias, &grads.norm_weight, &grads.norm_bias}) plan.sums.add_job(*sum);
  for (int tap = 0; tap <= 2 * plan.problem.reach; ++tap)
    plan.sums.add_job(grads.weight, tap * grads.weight.strides[1]);
  plan.grad_normed_at = ceil_div(plan.sums.partial_bytes(context), 256) * 256;
  plan.has_second_pass =
      call.grad_x && (call.forward.norm != Norm::none || call.grad_residual || x.dtype != call.grad_out.dtype);
  plan.bytes = plan.grad_normed_at + (plan.has_second_pass ? count(x) * size_of(call.grad_out.dtype) : 0);
  return plan;
}

void launch_by_rows(cuda::Prebuilt& kernel, const Problem& p, DType x, DType convolved, const Context& context) {
  bool whole = p.channels % kWide == 0;
  for (const Sequences& operand : {p.x, p.grad_normed, p.grad_residual, p.grad_x}) {
    whole = whole && aligned(operand.data, 16) && operand.batch_stride % kWide == 0 && operand.time_stride % kWide == 0;
  }
  kernel.launch(convolved, (whole ? 1 : 0) + (x == convolved ? 0 : 2),
                {{cuda::blocks_for(p.batches * p.length, kRowsPerBlock)}, {32 * kRowsPerBlock}}, p, context);
}

void launch_by_channels(cuda::Prebuilt& kernel, const Problem& p, DType x, DType convolved, const Context& context) {
  const cuda::Extent blocks{cuda::blocks_for(p.channels, kBlock), static_cast<unsigned>(p.slicing.slices)};
  kernel.launch(convolved, x == convolved ? 0 : 1, {blocks, {kBlock}}, p, context);
}

}  // namespace

Slicing plan_slices(const View& x, Pace pace, const Gpu& gpu) {
  if (count(x) == 0) return {};
  const std::int64_t per_sequence = ceil_div(x.shape[1], pace.steps);
  const std::int64_t chunks = x.shape[0] * per_sequence;
  const std::int64_t room =
      std::max<std::int64_t>(std::int64_t{gpu.processors} * pace.blocks / ceil_div(x.shape[2], kBlock), 1);
  const std::int64_t per_slice = ceil_div(chunks, room);
  return {static_cast<int>(per_sequence), chunks, per_slice, static_cast<int>(ceil_div(chunks, per_slice))};
}

}  // namespace conv

Support query(const NormConv1d& call, const Context& context) {
  return {answer([&] { conv::check(call, context); })};
}

Status run(const NormConv1d& call, const Context& context) {
  return answer([&] {
    const conv::Problem problem = conv::check(call, context);
    if (count(call.x) == 0) return;
    static cuda::Prebuilt statistics("conv/norm", "norm_statistics"), convolution("conv/convolution", "convolution");
    if (call.norm != Norm::none) conv::launch_by_rows(statistics, problem, call.x.dtype, call.x.dtype, context);
    conv::launch_by_channels(convolution, problem, call.x.dtype, call.out.dtype, context);
    count_launch(Kernel::norm_conv1d);
  });
}

Support query(const NormConv1dBackward& call, const Context& context) {
  return answer_query([&] { return conv::check(call, context).bytes; });
}

Status run(const NormConv1dBackward& call, const Context& context) {
  return answer([&] {
    auto [problem, sums, grad_normed_at, bytes, has_second_pass] = conv::check(call, context);
    require_workspace(context, bytes);
    const View& x = call.forward.x;
    sums.partial = problem.partial = static_cast<float*>(context.workspace);
    if (count(x) > 0) {
      problem.grad_normed = conv::Sequences(call.grad_x);
      if (has_second_pass) {
        const char* grad_normed = static_cast<char*>(context.workspace) + grad_normed_at;
        problem.grad_normed =
            conv::Sequences(dense(grad_normed, call.grad_out.dtype, {x.shape[0], x.shape[1], x.shape[2]}));
        problem.grad_residual = conv::Sequences(call.grad_residual);
        problem.grad_x = conv::Sequences(call.grad_x);
      }
      static cuda::Prebuilt convolution("conv/convolution", "convolution_backward"), norm("conv/norm", "norm_backward");
      conv::launch_by_channels(convolution, problem, x.dtype, call.grad_out.dtype, context);
      if (has_second_pass) conv::launch_by_rows(norm, problem, x.dtype, call.grad_out.dtype, context);
      count_launch(Kernel::norm_conv1d_backward);
    }
    add_up(sums, context);
  });
}

}  // namespace epifuse
