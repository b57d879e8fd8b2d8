// The checks of k2's Swoosh, and its CPU kernels.
#include "kernels/swoosh/swoosh.hpp"

#include <algorithm>

#include "core/checks.hpp"
#include "core/device.hpp"
#include "core/launches.hpp"
#include "core/philox.hpp"
#include "driver/prebuilt.hpp"
#include "kernels/activations/vectorised.hpp"

namespace epifuse {
namespace {

constexpr int kBatch = 256;

template <class T>
void forward(const SwooshParameters& p, std::int64_t first, int length) {
  const SwooshRule rule = p.rule;
  const T* x = static_cast<const T*>(p.narrow) + first;
  float y[kBatch];
  float sigmoid[kBatch];
  for (int i = 0; i < length; ++i) {
    const SwooshRule::Point point = rule.at(widen(x[i]));
    y[i] = point.y;
    sigmoid[i] = point.sigmoid;
  }
  if (p.derivative != nullptr) {
    for (int i = 0; i < length; ++i) p.derivative[first + i] = sigmoid[i] - activations::kSwooshLeak;
  }
  if (p.codes != nullptr) {
    std::uint32_t random[kBatch];
    const auto key = static_cast<std::uint64_t>(*p.seed);
    for (int i = 0; i < kBatch; i += 8) {
      const RandomWords words = philox(key, (first + i) / 8);
      for (int j = 0; j < 8; ++j) random[i + j] = words.half(j);
    }
    std::uint8_t* codes = p.codes + first;
    for (int i = 0; i < length; ++i) {
      SwooshRule::Point point{y[i], sigmoid[i]};
      codes[i] = rule.train(point, random[i]);
      y[i] = point.y;
    }
  }
  std::copy_n(y, length, p.wide + first);
}

template <class T>
void backward(const SwooshParameters& p, std::int64_t first, int length) {
  const SwooshRule rule = p.rule;
  T* grad_x = static_cast<T*>(p.narrow) + first;
  const float* grad_out = p.wide + first;
  const std::uint8_t* codes = p.codes + first;
  for (int i = 0; i < length; ++i) grad_x[i] = narrow<T>(grad_out[i] * rule.slope(codes[i]));
}

void launch_on_gpu(SwooshParameters p, DType dtype, bool back, const Context& context) {
  constexpr int kPerBlock = 4 * SwooshParameters::kQuadsPerThread * SwooshParameters::kBlock;
  static cuda::Prebuilt kernel("swoosh/gpu", "k2_swoosh");
  if (aligned(p.narrow, 4 * size_of(dtype)) && aligned(p.wide, 16) && aligned(p.derivative, 16) && aligned(p.codes, 4))
    p.whole_blocks = p.size / kPerBlock;
  kernel.launch(dtype, back ? 1 : 0, {{cuda::blocks_for(p.size, kPerBlock)}, {SwooshParameters::kBlock}}, p, context);
}

void launch(const SwooshParameters& p, DType dtype, Kernel kernel, const Context& context) {
  constexpr std::int64_t kPerTask = 32768;
  gpu_of(context);
  if (p.size == 0) return;
  const bool back = kernel == Kernel::swoosh_backward;
  if (context.device == kCpu) {
    parallel_for(context, ceil_div(p.size, kPerTask), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t first = begin * kPerTask; first < std::min(end * kPerTask, p.size); first += kBatch) {
        const auto length = static_cast<int>(std::min<std::int64_t>(kBatch, p.size - first));
        with_element(dtype, [&]<class T>(T) {
          vectorised([&] { back ? backward<T>(p, first, length) : forward<T>(p, first, length); });
        });
      }
    });
  } else {
    launch_on_gpu(p, dtype, back, context);
  }
  count_launch(kernel);
}

template <class Element>
Element* contiguous(Operand operand, DType dtype, std::int64_t size) {
  require_shape(operand, dtype, {size});
  require(size <= 1 || operand.view.strides[0] == 1, "%s must be contiguous", operand.name);
  return static_cast<Element*>(operand.view.data);
}

SwooshRule rule_for(bool right, float dropout) {
  using activations::SwooshL, activations::SwooshR;
  require(dropout >= 0 && dropout <= 1, "dropout_prob is %g, but must be in [0, 1]", static_cast<double>(dropout));
  return {right ? SwooshR::kShift : SwooshL::kShift, right ? SwooshR::kOffset : SwooshL::kOffset,
          dropout < 1 ? 1 / (1 - dropout) : 0, static_cast<std::uint32_t>(std::lround(dropout * 0x1p16F))};
}

}  // namespace

Status run(const K2Swoosh& call, const Context& context) {
  return answer([&] {
    require_floats({"x", call.x}, 1);
    const std::int64_t size = call.x.shape[0];
    const SwooshParameters p{
        .rule = rule_for(call.right, call.dropout),
        .size = size,
        .narrow = contiguous<void>({"x", call.x}, call.x.dtype, size),
        .wide = contiguous<float>({"out", call.out}, DType::float32, size),
        .derivative =
            call.derivative ? contiguous<float>({"derivative", call.derivative}, DType::float32, size) : nullptr,
        .codes = call.codes ? contiguous<std::uint8_t>({"codes", call.codes}, DType::uint8, size) : nullptr,
        .seed = call.codes ? contiguous<std::int64_t>({"seed", call.seed}, DType::int64, 1) : nullptr};
    launch(p, call.x.dtype, Kernel::swoosh, context);
  });
}

Status run(const K2SwooshBackward& call, const Context& context) {
  return answer([&] {
    require_floats({"grad_x", call.grad_x}, 1);
    const std::int64_t size = call.grad_x.shape[0];
    const SwooshParameters p{.rule = rule_for(false, call.dropout),
                             .size = size,
                             .narrow = contiguous<void>({"grad_x", call.grad_x}, call.grad_x.dtype, size),
                             .wide = contiguous<float>({"grad_out", call.grad_out}, DType::float32, size),
                             .derivative = nullptr,
                             .codes = contiguous<std::uint8_t>({"codes", call.codes}, DType::uint8, size),
                             .seed = nullptr};
    launch(p, call.grad_x.dtype, Kernel::swoosh_backward, context);
  });
}

}  // namespace epifuse
