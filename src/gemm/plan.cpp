#include "gemm/plan.hpp"

#include <algorithm>
#include <cmath>

#include "core/views.hpp"

namespace epifuse::gemm {

// In 64,000 shapes on an H100 with cuBLAS 13, K was never split up to 2560. From 3072 on it was split only where m * n
// was under 131 * K, so this leaves a margin of two.
bool matches_cublas(std::int64_t m, std::int64_t k, std::int64_t n) {
  return k <= 2560 || static_cast<double>(m) * static_cast<double>(n) >= 256. * static_cast<double>(k);
}

bool forward_pays(const Shape& /*shape*/, const Gpu& /*gpu*/) { return true; }
bool backward_pays(std::int64_t, std::int64_t, std::int64_t, const Gpu&) { return true; }
bool merging_pays(const Shape& /*shape*/, const Gpu& /*gpu*/) { return true; }

int choose_tiling(const Shape& shape, const Gpu& gpu) {
  return ceil_div(shape.m, 128) * ceil_div(shape.n * shape.layers, 128) < 4 * gpu.processors ? 5 : shape.k > 1024 ? 1 : 0;
}

Schedule plan_schedule(const Tiling& tiling, std::int64_t m, std::int64_t k, std::int64_t panels, const Gpu& gpu) {
  constexpr std::int64_t kWeightsKeptInL2 = std::int64_t{4} << 20;  // elements
  Schedule schedule{.down = static_cast<int>(ceil_div(m, 2 * tiling.tile_rows())),
                    .across = static_cast<int>(ceil_div(panels, 2)),
                    .group = 1,
                    .steps = static_cast<int>(ceil_div(k, kDepth)),
                    .clusters = std::max(gpu.processors / 2, 1)};
  if (panels * tiling.panel() * k > kWeightsKeptInL2) {
    // A square wave reads the least.
    schedule.group = std::min(schedule.down, 2048 / (2 * tiling.tile_rows()));
  }
  schedule.clusters = static_cast<int>(std::min<std::int64_t>(schedule.clusters, std::int64_t{schedule.down} * schedule.across));
  return schedule;
}

}  // namespace epifuse::gemm
