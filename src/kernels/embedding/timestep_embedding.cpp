// The API of the timestep embedding, and its CPU kernel.
#include "epifuse/timestep_embedding.hpp"

#include <algorithm>

#include "core/checks.hpp"
#include "core/device.hpp"
#include "core/launches.hpp"
#include "driver/prebuilt.hpp"
#include "kernels/activations/vectorised.hpp"
#include "kernels/embedding/sinusoid.hpp"

namespace epifuse {
namespace {

constexpr int kBatch = 64;

template <class T>
void embed_rows(const Sinusoid& p, std::int64_t begin, std::int64_t end) {
  const auto store = [&](std::int64_t row, std::int64_t column, int length, const float* from) {
    T* to = static_cast<T*>(p.out.data) + row * p.out.stride + column * p.column_stride;
    for (int i = 0; i < length; ++i) to[i * p.column_stride] = narrow<T>(from[i]);
  };
  for (std::int64_t first = 0; first < p.half; first += kBatch) {
    const auto length = static_cast<int>(std::min<std::int64_t>(kBatch, p.half - first));
    float frequencies[kBatch] = {};
    float wave[kBatch];
    for (int i = 0; i < length; ++i) frequencies[i] = p.frequency(first + i);
    for (std::int64_t row = begin; row < end; ++row) {
      const float time = p.t.get(row);
      float angles[kBatch];
      int beyond = 0;
      for (int i = 0; i < kBatch; ++i) angles[i] = p.angle(time, frequencies[i]);
      for (const float angle : angles) beyond += std::fabs(angle) <= host::kLargestAngle ? 0 : 1;
      for (int i = 0; i < kBatch; ++i) wave[i] = host::sine(angles[i], 0);
      for (int i = 0; beyond > 0 && i < length; ++i) wave[i] = std::sin(angles[i]);
      store(row, p.sin_start + first, length, wave);
      for (int i = 0; i < kBatch; ++i) wave[i] = host::sine(angles[i], 0.5);
      for (int i = 0; beyond > 0 && i < length; ++i) wave[i] = std::cos(angles[i]);
      store(row, p.cos_start + first, length, wave);
    }
  }
  for (std::int64_t row = begin; p.odd && row < end; ++row) p.write(row, 2 * p.half, 0.F);
}

void embed_on_cpu(const Sinusoid& sinusoid, const Context& context) {
  constexpr std::int64_t kRowsPerTask = 64;  // share each frequency, and stay in cache
  parallel_for(context, ceil_div(sinusoid.rows, kRowsPerTask), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin * kRowsPerTask; row < end * kRowsPerTask; row += kRowsPerTask) {
      with_element(sinusoid.out.dtype, [&]<class T>(T) {
        vectorised([&] { embed_rows<T>(sinusoid, row, std::min(row + kRowsPerTask, sinusoid.rows)); });
      });
    }
  });
}

Sinusoid checked(const TimestepEmbedding& call, const Context& context) {
  require_view({"t", call.t});
  require(call.t.rank == 1, "t has rank %d, but must have 1", call.t.rank);
  require_floats({"out", call.out}, 2);
  const std::int64_t dim = call.out.shape[1];
  const std::int64_t half = dim / 2;
  require_shape({"out", call.out}, call.out.dtype, {call.t.shape[0], dim});
  require_apart({{"out", call.out}}, {{"t", call.t}});
  const double span = static_cast<double>(half) - call.downscale_freq_shift;
  require(half == 0 || span != 0, "downscale_freq_shift is %g, but must differ from dim // 2",
          call.downscale_freq_shift);
  require(call.max_period > 0, "max_period is %g, but must be positive", call.max_period);
  gpu_of(context);
  return {.t = Scalars(call.t),
          .out = Scalars(call.out),
          .rows = call.t.shape[0],
          .half = half,
          .column_stride = call.out.strides[1],
          .sin_start = call.flip_sin_to_cos ? half : 0,
          .cos_start = call.flip_sin_to_cos ? 0 : half,
          .odd = dim % 2 == 1,
          .decay = static_cast<float>(-std::log(call.max_period)),
          .span = static_cast<float>(span),
          .reciprocal_span = half == 0 ? 0 : static_cast<float>(1 / span),
          .scale = static_cast<float>(call.scale)};
}

}  // namespace

Support query(const TimestepEmbedding& call, const Context& context) {
  return {answer([&] { checked(call, context); })};
}

Status run(const TimestepEmbedding& call, const Context& context) {
  return answer([&] {
    const Sinusoid sinusoid = checked(call, context);
    if (count(call.out) == 0) return;
    if (context.device == kCpu) {
      embed_on_cpu(sinusoid, context);
    } else {
      static cuda::Prebuilt kernel("embedding/gpu", "timestep_embedding");
      const std::int64_t threads = sinusoid.rows * ceil_div(call.out.shape[1], 2);
      kernel.launch(DType::float32, 0, {{cuda::blocks_for(threads, Sinusoid::kBlock)}, {Sinusoid::kBlock}}, sinusoid,
                    context);
    }
    count_launch(Kernel::timestep_embedding);
  });
}

}  // namespace epifuse
