// The API of the matrix products: checks, then a tiling and a launch.
#include "kernels/gemm/gemm.hpp"

#include <algorithm>

#include "core/checks.hpp"
#include "core/column_sums.hpp"
#include "core/launches.hpp"
#include "kernels/activations/epilogue.hpp"
#include "kernels/elementwise/kernels.hpp"
#include "kernels/gemm/jobs.hpp"
#include "kernels/gemm/launch.hpp"

namespace epifuse {
namespace gemm {
namespace {

void require_no_obstacle(const char* name, const char* reason) {
  if (reason != nullptr) refuse(Code::unsupported, "our GEMM cannot take %s: %s", name, reason);
}

void require_matrices(std::initializer_list<Operand> operands) {
  for (const Operand& operand : operands) {
    if (operand.view) require_no_obstacle(operand.name, obstacle(operand.view));
  }
}

void require_loop(Loop loop, DType dtype, const Context& context) {
  require_no_obstacle("this device", obstacle(loop, gpu_of(context), dtype));
}

void require_projection(const Projection& layer, const View& x, std::int64_t n) {
  require_shape({"weight", layer.weight}, x.dtype, {n, x.shape[1]});
  if (layer.bias) require_shape({"bias", layer.bias}, x.dtype, {n});
  if (layer.out) require_shape({"a layer's out", layer.out}, x.dtype, {x.shape[0], n});
}

Choice resolve(Choice choice, const Shape& shape, bool backward, const Context& context) {
  const Gpu gpu = gpu_of(context);
  if (choice.tiling == Choice::kAny) return {choice.loop, choose_tiling(choice.loop, shape, backward, gpu)};
  require(std::ranges::count(tilings_of(choice.loop, backward, gpu), choice.tiling) == 1, "this GPU has no tiling %d",
          choice.tiling);
  return choice;
}

void count_product(Kernel kernel, Loop loop) {
  count_launch(kernel);
  if (loop == Loop::ampere) count_launch(Kernel::ampere);
}

// A device that cannot be asked is refused later, after the call's own faults.
Loop loop_in(const Context& context) {
  Loop loop = Loop::hopper;
  static_cast<void>(answer([&] { loop = loop_of(gpu_of(context)); }));
  return loop;
}

void check(const Linear& call, const Context& context, Loop loop) {
  const auto& [x, layer, value, out, epilogue, late_bias] = call;
  require_floats({"x", x}, 2);
  require_floats({"weight", layer.weight}, 2);
  const std::int64_t n = layer.weight.shape[0];
  require_epilogue(epilogue, static_cast<bool>(value.weight));
  require_projection(layer, x, n);
  if (value.weight || value.bias || value.out) {
    require_projection(value, x, n);
    require(!value.out == !layer.out, "layer.out and value.out go together");
  }
  require_shape({"out", out}, x.dtype, {x.shape[0], n});
  require_apart(
      {{"out", out}, {"layer.out", layer.out}, {"value.out", value.out}},
      {{"x", x}, {"weight", layer.weight}, {"weight", value.weight}, {"bias", layer.bias}, {"bias", value.bias}});
  require_loop(loop, call.x.dtype, context);
  require_no_obstacle("this epilogue", obstacle(epilogue));
  require_matrices({{"x", x},
                    {"weight", layer.weight},
                    {"weight", value.weight},
                    {"out", out},
                    {"layer.out", layer.out},
                    {"value.out", value.out}});
}

void check(const MultiLinear& call, const Context& context, Loop loop) {
  require_floats({"x", call.x}, 2);
  require(!call.layers.empty(), "layers is empty");
  for (const Projection& layer : call.layers) {
    require_floats({"weight", layer.weight}, 2);
    require(static_cast<bool>(layer.out), "a layer's out is missing");
    require_projection(layer, call.x, layer.weight.shape[0]);
  }
  for (const Projection& layer : call.layers) {
    for (const Projection& other : call.layers) {
      const View none;
      require_apart({{"a layer's out", layer.out}}, {{"x", call.x},
                                                     {"weight", other.weight},
                                                     {"bias", other.bias},
                                                     {"another", &other < &layer ? other.out : none}});
    }
  }
  require_loop(loop, call.x.dtype, context);
  for (const Projection& layer : call.layers) {
    require_matrices({{"x", call.x}, {"weight", layer.weight}, {"a layer's out", layer.out}});
  }
}

ColumnSums check(const LinearBackward& call, const Context& context, Loop loop) {
  const Elementwise& forward = call.forward;
  require_floats({"x", forward.x}, 2);
  require_elementwise(forward);
  require(!forward.bias && !forward.value_bias, "the pre-activations already hold the bias");
  require(forward.axis == 1, "axis is %d, but must be 1", forward.axis);
  require_floats({"next_weight", call.next_weight}, 2);
  const std::int64_t m = forward.x.shape[0];
  const std::int64_t n = forward.x.shape[1];
  require_shape({"next_weight", call.next_weight}, forward.x.dtype, {call.next_weight.shape[0], n});
  require_shape({"grad_next", call.grad_next}, forward.x.dtype, {m, call.next_weight.shape[0]});
  require_gradients(forward, call.grads, call.grad_next, call.next_weight);
  require_loop(loop, forward.x.dtype, context);
  require_no_obstacle("this epilogue", obstacle(forward.epilogue));
  require_matrices({{"x", forward.x},
                    {"value", forward.value},
                    {"out", forward.out},
                    {"grad_next", call.grad_next},
                    {"next_weight", call.next_weight},
                    {"grads.x", call.grads.x},
                    {"grads.value", call.grads.value}});
  ColumnSums sums{
      .partial = context.workspace, .outer = ceil_div(m, kBackwardTiling.rows) * kPartialRowsPerTile, .columns = n};
  if (call.grads.bias || call.grads.value_bias) {
    sums.add_job(call.grads.bias);
    if (forward.value) sums.add_job(call.grads.value_bias);
  }
  return sums;
}

}  // namespace

const char* obstacle(Loop loop, const Gpu& gpu, DType dtype) {
  constexpr int kAmpereBuilt[] = {EPIFUSE_AMPERE_CAPABILITIES 0};
  const int capability = gpu.capability;
  if (loop == Loop::hopper) {
    if (capability != 90) return "the device is not a GPU of compute capability 9.0";
    return EPIFUSE_HAS_HOPPER ? nullptr : "this build leaves out the Hopper kernels";
  }
  if (capability < 75 || (capability > 90 && capability / 10 != 12))
    return "the device is not a GPU of compute capability 9.0, 7.5, 8.x or 12.x";
  if (capability < 80 && dtype == DType::bfloat16) return "the device has no bfloat16 products";
  const auto serves = [&](int built) { return built / 10 == capability / 10 && built <= capability; };
  return std::ranges::any_of(kAmpereBuilt, serves) ? nullptr : "this build has no GEMM for this GPU";
}

Loop loop_of(const Gpu& gpu) {
  return obstacle(Loop::hopper, gpu, DType::float16) == nullptr ? Loop::hopper : Loop::ampere;
}

const char* obstacle(const View& matrix) {
  constexpr std::int64_t kMostPerAxis = std::int64_t{1} << 30;  // coordinates are 32-bit, and tiles overhang
  const std::int64_t rows = matrix.shape[0];
  const std::int64_t columns = matrix.shape[1];
  if (matrix.dtype != DType::float16 && matrix.dtype != DType::bfloat16) return "the dtype is not float16 or bfloat16";
  if (rows == 0 || columns == 0) return "a matrix is empty";
  if (rows > kMostPerAxis || columns > kMostPerAxis) return "an axis is longer than 2^30";
  if (columns % 8 != 0) return "a width is not a multiple of 8";
  if (matrix.strides[1] != 1 || (rows > 1 && matrix.strides[0] < columns)) return "a matrix's rows are not contiguous";
  if (!aligned(matrix.data, 16) || (rows > 1 && matrix.strides[0] % 8 != 0))
    return "a matrix's rows are not aligned to 16 bytes";
  return nullptr;
}

const char* obstacle(const Epilogue& epilogue) {
  return has_fast_value(epilogue) ? nullptr : "value_activation is not identity or softsign";
}

Shape shape_of(const MultiLinear& call) {
  const auto layers = static_cast<int>(call.layers.size());
  std::int64_t width = 0;
  for (const Projection& layer : call.layers) width += layer.weight.shape[0];
  return {call.x.shape[0], call.x.shape[1], ceil_div(width, layers), Mode::multi, layers};
}

Status run(const Linear& call, const Context& context, Choice choice) {
  return answer([&] {
    check(call, context, choice.loop);
    const Shape shape{call.x.shape[0], call.x.shape[1], call.out.shape[1],
                      call.value.weight ? Mode::gated : Mode::plain};
    launch(call, resolve(choice, shape, false, context), context);
    count_product(Kernel::linear, choice.loop);
  });
}

Status run(const MultiLinear& call, const Context& context, Choice choice) {
  return answer([&] {
    check(call, context, choice.loop);
    const std::size_t share = ceil_div(call.layers.size(), ceil_div(call.layers.size(), kMostLayersPerLaunch));
    for (std::size_t first = 0; first < call.layers.size(); first += share) {
      const MultiLinear part{call.x, call.layers.subspan(first, std::min(share, call.layers.size() - first)),
                             call.late_bias};
      launch(part, resolve(choice, shape_of(part), false, context), context);
      count_product(Kernel::multi_linear, choice.loop);
    }
  });
}

Support query(const LinearBackward& call, const Context& context, Loop loop) {
  return answer_query([&] { return check(call, context, loop).partial_bytes(context); });
}

Status run(const LinearBackward& call, const Context& context, Choice choice, const View& product) {
  return answer([&] {
    const ColumnSums sums = check(call, context, choice.loop);
    require_workspace(context, sums.partial_bytes(context));
    const View& x = call.forward.x;
    launch(call, product, sums.jobs > 0 ? static_cast<float*>(context.workspace) : nullptr,
           resolve(choice, {x.shape[0], call.grad_next.shape[1], x.shape[1]}, true, context), context);
    count_product(product ? Kernel::elementwise_backward : Kernel::linear_backward, choice.loop);
    add_up(sums, context);
  });
}

}  // namespace gemm

Support query(const Linear& call, const Context& context) {
  return {answer([&] { gemm::check(call, context, gemm::loop_in(context)); })};
}

Status run(const Linear& call, const Context& context) { return gemm::run(call, context, {gemm::loop_in(context)}); }

Support query(const MultiLinear& call, const Context& context) {
  return {answer([&] { gemm::check(call, context, gemm::loop_in(context)); })};
}

Status run(const MultiLinear& call, const Context& context) {
  return gemm::run(call, context, {gemm::loop_in(context)});
}

Support query(const LinearBackward& call, const Context& context) {
  return gemm::query(call, context, gemm::loop_in(context));
}

Status run(const LinearBackward& call, const Context& context) {
  return gemm::run(call, context, {gemm::loop_in(context)}, {});
}

}  // namespace epifuse
