// Lays out a job for the loop of its tiling, and launches it.
#include "kernels/gemm/launch.hpp"

#include <bit>

#include "core/views.hpp"
#include "driver/prebuilt.hpp"
#include "kernels/gemm/jobs.hpp"

namespace epifuse::gemm {
namespace {

Matrix matrix_of(const View& view) {
  if (!view) return {};
  return {view.data, view.shape[0] > 1 ? view.strides[0] : view.shape[1], static_cast<int>(view.shape[0]),
          static_cast<int>(view.shape[1])};
}

template <class Job>
void start(cuda::Prebuilt& kernel, DType dtype, int variant, const Job& job, cuda::Geometry geometry,
           const Context& context) {
  require(std::int64_t{job.schedule.down} * job.schedule.across < 1 << 30, "the product has over 2^30 tiles");
  geometry.blocks.x = job.schedule.blocks;
  kernel.launch(dtype, variant, geometry, job, context);
}

struct Hopper {
  using Source = TensorMap;
  Tiling tiling;

  static inline cuda::Prebuilt forward[] = {{"gemm/hopper_plain", "hopper_linear"},
                                            {"gemm/hopper_gated", "hopper_linear"},
                                            {"gemm/hopper_multi", "hopper_linear"}};
  static inline cuda::Prebuilt backward[] = {{"gemm/hopper_backward", "hopper_backward"},
                                             {"gemm/hopper_backward", "hopper_gated_backward"}};

  [[nodiscard]] cuda::Geometry geometry() const {
    return {.threads = {kHopperThreads}, .shared_bytes = tiling.shared_bytes(), .early = true};
  }

  // For boxes that are swizzled over their whole row, which is 32, 64 or 128 bytes.
  static TensorMap source(const View& view, unsigned box_rows, unsigned box_columns) {
    constexpr int kUint16 = 1, kNone = 0, kPromoteTo256Bytes = 3;
    using Wide = const std::uint64_t*;
    using Narrow = const std::uint32_t*;
    static const auto encode =
        cuda::driver().function<TensorMap*, int, unsigned, void*, Wide, Wide, Narrow, Narrow, int, int, int, int>(
            "cuTensorMapEncodeTiled");
    const std::uint64_t size[] = {static_cast<std::uint64_t>(view.shape[1]), static_cast<std::uint64_t>(view.shape[0])};
    const std::uint64_t pitch = 2 * matrix_of(view).pitch;
    const std::uint32_t box[] = {box_columns, box_rows}, step[] = {1, 1};
    const auto swizzle = static_cast<int>(std::bit_width(box_columns / 16));
    TensorMap map{};
    cuda::check(encode(&map, kUint16, 2, view.data, size, &pitch, box, step, kNone, swizzle, kPromoteTo256Bytes, kNone),
                "describing a matrix");
    return map;
  }
};

struct Ampere {
  using Source = Matrix;
  WarpTiling tiling;

  static inline cuda::Prebuilt forward[] = {{"gemm/ampere_plain", "ampere_linear"},
                                            {"gemm/ampere_gated", "ampere_linear"},
                                            {"gemm/ampere_multi", "ampere_linear"}};
  static inline cuda::Prebuilt backward[] = {{"gemm/ampere_backward", "ampere_backward"},
                                             {"gemm/ampere_backward", "ampere_gated_backward"}};

  [[nodiscard]] cuda::Geometry geometry() const {
    return {.threads = {static_cast<unsigned>(tiling.threads())}, .shared_bytes = tiling.shared_bytes()};
  }

  static Matrix source(const View& view, unsigned /*box_rows*/, unsigned /*box_columns*/) { return matrix_of(view); }
};

template <class Body>
void with_loop(Choice choice, bool backward, const Context& context, Body body) {
  cuda::enter(context);
  if (choice.loop == Loop::hopper) {
    body(Hopper{backward ? kBackwardTiling : kTilings[choice.tiling]});
  } else {
    body(Ampere{warp_tiling(choice.tiling, backward)});
  }
}

template <Mode kMode>
void launch_forward(const View& x, std::span<const Projection> layers, const View& out, const Epilogue& epilogue,
                    bool late_bias, Choice choice, const Context& context) {
  with_loop(choice, false, context, [&]<class L>(const L& loop) {
    const int panel = loop.tiling.panel(), chunk = chunk_columns(panel);
    ForwardJob<typename L::Source, kMode> job{.epilogue = epilogue,
                                              .layer_count = static_cast<int>(layers.size()),
                                              .saves = static_cast<bool>(layers[0].out),
                                              .late_bias = late_bias};
    if (out) job.out = L::source(out, kChunkRows, chunk);
    int panels = 0;
    for (int i = 0; i < job.layer_count; ++i) {
      const auto& [weight, bias, sums] = layers[i];
      const auto width = static_cast<int>(weight.shape[0]);
      job.weights[i] = L::source(weight, panel, kDepth);
      if (sums) job.sums[i] = L::source(sums, kChunkRows, chunk);
      job.layers[i] = {bias ? bias.data : nullptr, bias.strides[0], width, panels};
      panels += ceil_div(width, panel);
    }
    job.schedule = plan_schedule(loop.tiling, x.shape[0], x.shape[1], panels, gpu_of(context));
    job.x = L::source(x, job.schedule.box_rows, kDepth);
    start(L::forward[static_cast<int>(kMode)], x.dtype, choice.tiling, job, loop.geometry(), context);
  });
}

}  // namespace

void launch(const Linear& call, Choice choice, const Context& context) {
  const Projection both[] = {call.layer, call.value};
  const bool gated = static_cast<bool>(call.value.weight);
  (gated ? launch_forward<Mode::gated> : launch_forward<Mode::plain>)(call.x, std::span(both, gated ? 2 : 1), call.out,
                                                                      call.epilogue, call.late_bias, choice, context);
}

void launch(const MultiLinear& call, Choice choice, const Context& context) {
  launch_forward<Mode::multi>(call.x, call.layers, {}, {}, call.late_bias, choice, context);
}

void launch(const LinearBackward& call, const View& product, float* partial, Choice choice, const Context& context) {
  with_loop(choice, true, context, [&]<class L>(const L& loop) {
    const Elementwise& forward = call.forward;
    const int panel = loop.tiling.panel();
    const Schedule schedule = plan_schedule(loop.tiling, forward.x.shape[0], product ? 0 : call.grad_next.shape[1],
                                            ceil_div(forward.x.shape[1], panel), gpu_of(context));
    const BackwardJob<typename L::Source> job{
        .x = L::source(product ? product : call.grad_next, schedule.box_rows, kDepth),
        .weight = L::source(call.next_weight, kDepth, panel),
        .schedule = schedule,
        .gates = matrix_of(forward.x),
        .values = matrix_of(forward.value),
        .out = matrix_of(forward.out),
        .grad_gates = matrix_of(call.grads.x),
        .grad_values = matrix_of(call.grads.value),
        .partial = partial,
        .epilogue = forward.epilogue};
    start(L::backward[forward.value ? 1 : 0], forward.x.dtype, choice.tiling, job, loop.geometry(), context);
  });
}

}  // namespace epifuse::gemm
