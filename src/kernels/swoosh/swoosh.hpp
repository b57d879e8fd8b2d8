// Swoosh as k2 has it: float32 results, dropout, and a derivative saved in one byte. It is not in the public API.
#pragma once

#include "core/views.hpp"
#include "epifuse/context.hpp"
#include "kernels/activations/activations.hpp"

namespace epifuse {

// All views are contiguous vectors. With `codes` and a `seed` (one int64 on the device) it trains: it applies dropout
// and saves the derivative. With `derivative` it writes that in float32.
struct K2Swoosh {
  View x{}, out{}, derivative{}, codes{}, seed{};
  bool right = false;
  float dropout = 0;
};

struct K2SwooshBackward {
  View grad_out{}, codes{}, grad_x{};
  float dropout = 0;
};

Status run(const K2Swoosh& call, const Context& context);
Status run(const K2SwooshBackward& call, const Context& context);

// What both kernels of both devices do to one element.
struct SwooshRule {
  static constexpr float kCodesPerUnit = 255 / 1.005F;  // so the largest code of a kept element is 254
  static constexpr std::uint8_t kDropped = 255;

  float shift, offset, kept_scale;
  std::uint32_t drop_below;

  struct Point {
    float y, sigmoid;
  };

  [[nodiscard]] EPIFUSE_INLINE Point at(float x) const {
    using M = RoughMath;
    const float z = x - shift;
    const float small = M::exp(-fabsf(z));
    const float y = (z > 0.F ? z : 0.F) + M::log1p(small) - activations::kSwooshLeak * x - offset;
    return {y, M::divide(z >= 0.F ? 1.F : small, 1.F + small)};
  }

  // `random` has 16 bits. They decide dropout, and the low 8, still uniform among those kept, round the code.
  EPIFUSE_INLINE std::uint8_t train(Point& point, std::uint32_t random) const {
    const bool dropped = random < drop_below;
    const float noise = static_cast<float>(static_cast<int>(random & 0xffU)) * 0x1p-8F + 0x1p-9F;
    const float level = point.sigmoid * kCodesPerUnit + noise;
    point.y *= dropped ? 0.F : kept_scale;
    return dropped ? kDropped : static_cast<std::uint8_t>(static_cast<int>(level >= 0.F ? level : 0.F));
  }

  [[nodiscard]] EPIFUSE_INLINE float slope(std::uint8_t code) const {
    return code == kDropped ? 0.F
                            : (static_cast<float>(code) * (1 / kCodesPerUnit) - activations::kSwooshLeak) * kept_scale;
  }
};

struct SwooshParameters {
  static constexpr int kBlock = 256, kQuadsPerThread = 4;  // on a GPU

  SwooshRule rule;
  std::int64_t size;
  void* narrow;  // x going forward, and grad_x going back
  float* wide;   // out, or grad_out
  float* derivative;
  std::uint8_t* codes;
  const std::int64_t* seed;
  std::int64_t whole_blocks = 0;  // that move aligned quads
};

}  // namespace epifuse
