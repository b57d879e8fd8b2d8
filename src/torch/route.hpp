// The choice between our GEMM, on one of its two loops, and the portable route.
#pragma once

#include "kernels/gemm/gemm.hpp"
#include "torch/trials.hpp"

namespace epifuse::binding {

// Why the last choice on this thread fell on portable, or null. Reports show it.
inline thread_local const char* last_obstacle = nullptr;

// What a route needs to know of a call's speed.
struct Race {
  gemm::Shape shape;
  bool saves = false, is_backward = false;
  bool (*pays)(const gemm::Shape&, const Gpu&);  // by the Hopper loop's cost model
  Attempt attempt;                               // runs the call, for a GPU that has no model
};

// Collects the first reason against our GEMM. The codes are those of python/epifuse/_ops/routing.py.
class Route {
 public:
  // `is_batched` is whether eager multiplies x batch by batch if the weight is frozen.
  Route(std::int64_t code, const Call& call, DType dtype, bool is_batched);

  static bool is_forced(std::int64_t code) { return code >= kHopper; }

  void consider(const char* obstacle) {
    if (obstacle_ == nullptr) obstacle_ = obstacle;
  }

  void consider(const View& matrix) { consider(gemm::obstacle(matrix)); }

  // A reason that forcing the route overrules.
  void prefer(bool holds, const char* otherwise) {
    if (!holds && !is_forced(code_)) consider(otherwise);
  }

  // Our GEMM must give this the bits that cuBLAS does.
  void must_match(const Product& product);

  [[nodiscard]] gemm::Loop loop() const { return loop_; }
  [[nodiscard]] bool needs_no_trial() const { return is_verified(gpu_); }
  // Whether `choose` goes by a clock.
  [[nodiscard]] bool is_timed(bool is_backward) const;

  // Nothing for the portable route.
  std::optional<gemm::Choice> choose(const Race& race);

 private:
  static constexpr int kAutomatic = 0, kBatched = 1, kPortable = 2, kHopper = 3, kAmpere = 4, kFirstTiling = 5;
  static constexpr int kFirstAmpereTiling = kFirstTiling + gemm::kTilings.size();

  [[nodiscard]] int forced_tiling(bool is_backward) const;

  std::int64_t code_;
  const Call& call_;
  Gpu gpu_;
  DType dtype_;
  gemm::Loop loop_;
  std::vector<Product> unproved_;
  const char* obstacle_ = nullptr;
};

}  // namespace epifuse::binding
