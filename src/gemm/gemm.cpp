// The API of the matrix products: checks, then a tiling and a launch.
#include "gemm/gemm.hpp"

#include <algorithm>

#include "activations/epilogue.hpp"
#include "core/checks.hpp"
#include "core/column_sums.hpp"
#include "core/launches.hpp"
#include "elementwise/kernels.hpp"

namespace epifuse {
namespace gemm {
namespace {

void require_no_obstacle(const char* name, const char* reason) {
  if (reason != nullptr) refuse(Code::unsupported, "the hopper route cannot take %s: %s", name, reason);
}

void require_matrices(std::initializer_list<Operand> operands) {
  for (const Operand& operand : operands) {
    if (operand.view) require_no_obstacle(operand.name, obstacle(operand.view));
  }
}

Gpu require_hopper(const Context& context) {
  const Gpu gpu = gpu_of(context);
  require_no_obstacle("this device", obstacle(gpu));
  return gpu;
}

void require_projection(const Projection& layer, const View& x, std::int64_t n) {
  require_shape({"weight", layer.weight}, x.dtype, {n, x.shape[1]});
  if (layer.bias) require_shape({"bias", layer.bias}, x.dtype, {n});
  if (layer.out) require_shape({"a layer's out", layer.out}, x.dtype, {x.shape[0], n});
}

int resolve(int tiling, const Shape& shape, const Gpu& gpu) {
  require(tiling >= kChooseTiling && tiling < static_cast<int>(kTilings.size()), "there is no tiling %d", tiling);
  return tiling == kChooseTiling ? choose_tiling(shape, gpu) : tiling;
}

template <class Body>
void with_hopper_element(DType dtype, Body body) {
  dtype == DType::float16 ? body(Half{}) : body(BFloat{});
}

Gpu check(const Linear& call, const Context& context) {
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
  const Gpu gpu = require_hopper(context);
  require_no_obstacle("this epilogue", obstacle(epilogue));
  require_matrices({{"x", x},
                    {"weight", layer.weight},
                    {"weight", value.weight},
                    {"out", out},
                    {"layer.out", layer.out},
                    {"value.out", value.out}});
  return gpu;
}

Gpu check(const MultiLinear& call, const Context& context) {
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
  const Gpu gpu = require_hopper(context);
  for (const Projection& layer : call.layers) {
    require_matrices({{"x", call.x}, {"weight", layer.weight}, {"a layer's out", layer.out}});
  }
  return gpu;
}

ColumnSums check(const LinearBackward& call, const Context& context) {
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
  require_hopper(context);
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

const char* obstacle(const Gpu& gpu) {
  if (gpu.capability != 90) return "the device is not a GPU of compute capability 9.0";
  return kHasHopper ? nullptr : "this build leaves out the Hopper kernels";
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

Status run(const Linear& call, const Context& context, int tiling) {
  return answer([&] {
    const Gpu gpu = check(call, context);
    tiling = resolve(
        tiling, {call.x.shape[0], call.x.shape[1], call.out.shape[1], call.value.weight ? Mode::gated : Mode::plain},
        gpu);
    if constexpr (kHasHopper) {
      with_hopper_element(call.x.dtype, [&]<class T>(T) { launch_linear<T>(call, tiling, gpu, context); });
    }
    count_launch(Kernel::linear);
  });
}

Status run(const MultiLinear& call, const Context& context, int tiling) {
  return answer([&] {
    const Gpu gpu = check(call, context);
    const std::size_t share = ceil_div(call.layers.size(), ceil_div(call.layers.size(), kMostLayersPerLaunch));
    for (std::size_t first = 0; first < call.layers.size(); first += share) {
      const MultiLinear part{call.x, call.layers.subspan(first, std::min(share, call.layers.size() - first)),
                             call.late_bias};
      const int chosen = resolve(tiling, shape_of(part), gpu);
      if constexpr (kHasHopper) {
        with_hopper_element(call.x.dtype, [&]<class T>(T) { launch_multi_linear<T>(part, chosen, gpu, context); });
      }
      count_launch(Kernel::multi_linear);
    }
  });
}

}  // namespace gemm

Support query(const Linear& call, const Context& context) {
  return {answer([&] { gemm::check(call, context); })};
}

Status run(const Linear& call, const Context& context) { return gemm::run(call, context, gemm::kChooseTiling); }

Support query(const MultiLinear& call, const Context& context) {
  return {answer([&] { gemm::check(call, context); })};
}

Status run(const MultiLinear& call, const Context& context) { return gemm::run(call, context, gemm::kChooseTiling); }

Support query(const LinearBackward& call, const Context& context) {
  return answer_query([&] { return gemm::check(call, context).partial_bytes(context); });
}

Status run(const LinearBackward& call, const Context& context) {
  return answer([&] {
    const ColumnSums sums = gemm::check(call, context);
    require_workspace(context, sums.partial_bytes(context));
    if constexpr (kHasHopper) {
      float* partial = sums.jobs > 0 ? static_cast<float*>(context.workspace) : nullptr;
      gemm::with_hopper_element(call.grad_next.dtype, [&]<class T>(T) {
        gemm::launch_linear_backward<T>(call, partial, gpu_of(context), context);
      });
    }
    count_launch(Kernel::linear_backward);
    add_up(sums, context);
  });
}

}  // namespace epifuse
