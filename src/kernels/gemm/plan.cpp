// The constants here are microseconds, fitted to `tools/sweep_tilings.py speed` on an H100 and an H200.
#include "kernels/gemm/plan.hpp"

#include <algorithm>
#include <cmath>

#include "core/views.hpp"

namespace epifuse::gemm {
namespace {

// Two limits that are close slow a kernel more than either alone.
double soft_max(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

struct Sizes {
  explicit Sizes(const Shape& shape)
      : m(static_cast<double>(shape.m)),
        k(static_cast<double>(shape.k)),
        n(static_cast<double>(shape.n)),
        weights(shape.mode == Mode::gated ? 2 : shape.layers) {}

  double m, k, n, weights;
};

double hopper_time(const Tiling& tiling, const Shape& shape, const Gpu& gpu) {
  constexpr double kLaunch = 1.77;
  constexpr double kPerProduct = 1.82e-5, kPerStep = 0.029;  // an accumulator's element, for one step of K
  constexpr double kPerRowFromL2 = 1.81e-3;
  constexpr double kPerElement[] = {3.36e-4, 2.07e-4, 1.06e-4};  // of the epilogue, by Mode
  constexpr double kPerEpilogue = 0.32, kNarrowStores = 1.39, kUnhidden = 1.61;
  constexpr double kPerByte = 0.291e-6;

  const Sizes size(shape);
  const double rows = tiling.tile_rows();
  const double clusters = std::max(gpu.processors / 2, 1);
  const double tiles =
      std::ceil(size.m / (2 * rows)) * std::ceil(size.weights * std::ceil(size.n / tiling.panel()) / 2);
  const double waves = std::ceil(tiles / clusters);
  const double loading = kPerRowFromL2 * (std::min(rows, size.m) + tiling.panel()) * tiles / (waves * clusters);
  const double products =
      std::ceil(size.k / kDepth) * soft_max(kPerProduct * rows * tiling.columns + kPerStep, loading);
  const double epilogue = kPerEpilogue + kPerElement[static_cast<int>(shape.mode)] * tiling.rows * tiling.columns *
                                             (tiling.panel() % 32 == 0 ? 1 : kNarrowStores) *
                                             (tiling.pingpong ? 1 : kUnhidden);
  // In pingpong either the tensor cores are the limit, or each team's own turns are.
  const double busy = tiling.pingpong
                          ? std::max(waves * products + epilogue, std::ceil(waves / 2) * (products + epilogue) +
                                                                      (1 - std::fmod(waves, 2)) * products)
                          : waves * (products + epilogue);
  const double elements = size.m * size.k + size.weights * size.n * size.k + size.m * size.n * shape.layers;
  return kLaunch + soft_max(busy, kPerByte * 2 * elements);
}

double cublas_time(double m, double k, double n) {
  constexpr double kLaunch = 3.52, kPerK = 0.513e-3, kPerProduct = 2.72e-9, kPerByte = 0.257e-6;
  return kLaunch + kPerK * k + soft_max(kPerProduct * std::max(m, 64.) * k * n, kPerByte * 2 * (m * k + k * n + m * n));
}

double elementwise_time(double elements) {
  constexpr double kLaunch = 2.45, kPerByte = 0.398e-6;
  return kLaunch + kPerByte * 2 * elements;
}

int fastest_tiling(const Shape& shape, const Gpu& gpu) {
  std::array<double, kTilings.size()> times{};
  std::ranges::transform(kTilings, times.begin(),
                         [&](const Tiling& tiling) { return hopper_time(tiling, shape, gpu); });
  return static_cast<int>(std::ranges::min_element(times) - times.begin());
}

Schedule schedule_of(std::int64_t m, std::int64_t k, std::int64_t columns, int tile_rows, int tile_columns, int depth) {
  constexpr double kWeightsKeptInL2 = 4 << 20;  // elements
  constexpr int kRowsPerGroup = 2048;           // of 768 to 8192, the best on an H100 for K from 1536 to 6144
  const auto down = static_cast<int>(ceil_div(m, tile_rows));
  const bool weights_stay = static_cast<double>(columns) * static_cast<double>(k) <= kWeightsKeptInL2;
  return {.down = down,
          .across = static_cast<int>(ceil_div(columns, tile_columns)),
          .group = weights_stay ? 1 : std::min(down, kRowsPerGroup / tile_rows),
          .steps = static_cast<int>(ceil_div(k, depth)),
          .rows = static_cast<int>(m)};
}

}  // namespace

// In 64,000 shapes on an H100 with cuBLAS 13, K was never split up to 2560. From 3072 on it was split only where m * n
// was under 131 * K, so this leaves a margin of two.
bool matches_cublas(std::int64_t m, std::int64_t k, std::int64_t n) {
  return k <= 2560 || static_cast<double>(m) * static_cast<double>(n) >= 256. * static_cast<double>(k);
}

std::vector<int> tilings_of(Loop loop, bool backward, const Gpu& gpu) {
  const std::size_t count = loop == Loop::hopper ? (backward ? 1 : kTilings.size())
                                                 : (backward ? kBackwardWarpTilings.size() : kWarpTilings.size());
  std::vector<int> found;
  for (int index = 0; index < static_cast<int>(count); ++index) {
    if (loop == Loop::hopper || warp_tiling(index, backward).suits(gpu.capability)) found.push_back(index);
  }
  return found;
}

int choose_tiling(Loop loop, const Shape& shape, bool backward, const Gpu& gpu) {
  if (loop == Loop::hopper) return backward ? 0 : fastest_tiling(shape, gpu);
  const auto [m, k, n, weights] = Sizes(shape);
  const auto rank = [&, m = m, columns = weights * n](int index) {
    const WarpTiling tiling = warp_tiling(index, backward);
    const int area = tiling.tile_rows() * tiling.tile_columns();
    const bool is_paired = 2 * tiling.shared_bytes() <= shared_bytes_of(gpu.capability);
    return std::pair(m * columns < 0.75 * area * gpu.processors ? area : 0, !is_paired);
  };
  return std::ranges::min(tilings_of(loop, backward, gpu), {}, rank);
}

bool forward_pays(const Shape& shape, const Gpu& gpu) {
  const auto [m, k, n, weights] = Sizes(shape);
  const double portable = shape.mode == Mode::multi
                              ? weights * cublas_time(m, k, n)
                              : cublas_time(m, k, weights * n) + elementwise_time(m * n * (weights + 1));
  return hopper_time(kTilings[fastest_tiling(shape, gpu)], shape, gpu) < portable;
}

bool plain_pays(const Shape& shape, const Gpu& gpu) {
  constexpr double kCallingCublas = 20, kMostLost = 2;
  const auto [m, k, n, weights] = Sizes(shape);
  const Shape bare{shape.m, shape.k, shape.n, Mode::multi};  // whose epilogue only stores
  return hopper_time(kTilings[fastest_tiling(shape, gpu)], bare, gpu) <
         std::min(kCallingCublas, cublas_time(m, k, n) + kMostLost);
}

bool backward_pays(const Shape& shape, const Gpu& gpu) {
  const auto [m, k, n, weights] = Sizes(shape);
  // Both routes move the saved tensors and the gradients, but ours hides most of that behind the products.
  return hopper_time(kBackwardTiling, shape, gpu) < cublas_time(m, k, n) + elementwise_time(4 * m * n);
}

Schedule plan_schedule(const Tiling& tiling, std::int64_t m, std::int64_t k, std::int64_t panels, const Gpu& gpu) {
  Schedule schedule = schedule_of(m, k, panels * tiling.panel(), 2 * tiling.tile_rows(), tiling.columns, kDepth);
  const std::int64_t pairs = std::int64_t{schedule.down} * schedule.across;
  schedule.blocks = 2 * static_cast<int>(std::min<std::int64_t>(std::max(gpu.processors / 2, 1), pairs));
  schedule.box_rows = static_cast<int>(std::min<std::int64_t>(m, tiling.tile_rows()));
  return schedule;
}

Schedule plan_schedule(const WarpTiling& tiling, std::int64_t m, std::int64_t k, std::int64_t panels,
                       const Gpu& /*gpu*/) {
  Schedule schedule =
      schedule_of(m, k, panels * tiling.panel(), tiling.tile_rows(), tiling.tile_columns(), tiling.depth);
  schedule.blocks = static_cast<int>(std::int64_t{schedule.down} * schedule.across);
  return schedule;
}

}  // namespace epifuse::gemm
