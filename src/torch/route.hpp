// The choice between the hopper and portable routes.
#pragma once

#include <cstdint>

#include "core/errors.hpp"
#include "gemm/gemm.hpp"

namespace epifuse::binding {

// Why the last choice on this thread fell on portable, or null. Reports show it.
inline thread_local const char* last_obstacle = nullptr;

// Collects the first reason against hopper. The codes are those of python/epifuse/_ops/routing.py.
class Route {
 public:
  Route(std::int64_t code, const Gpu& gpu, bool is_strided) : code_(code) {
    require(code >= kAutomatic && code < kFirstTiling + std::ssize(gemm::kTilings), "route is unknown");
    consider(gemm::obstacle(gpu));
    if (code == kPortable) consider("portable was asked for, or eager sums in float16");
    if (code == kBatched && is_strided)
      consider("eager multiplies batch by batch, as x is strided and the weight frozen");
  }

  static bool forces_hopper(std::int64_t code) { return code >= kHopper; }

  void consider(const char* obstacle) {
    if (obstacle_ == nullptr) obstacle_ = obstacle;
  }

  void consider(const View& matrix) { consider(gemm::obstacle(matrix)); }

  // A reason that forcing the route overrules.
  template <class Holds>
  void prefer(Holds holds, const char* otherwise) {
    if (obstacle_ == nullptr && !forces_hopper(code_) && !holds()) obstacle_ = otherwise;
  }

  [[nodiscard]] bool takes_hopper() const {
    if (obstacle_ != nullptr && forces_hopper(code_))
      refuse(Code::unsupported, "the hopper route cannot run this call: %s", obstacle_);
    last_obstacle = obstacle_;
    return obstacle_ == nullptr;
  }

  [[nodiscard]] int tiling() const {
    return code_ >= kFirstTiling ? static_cast<int>(code_ - kFirstTiling) : gemm::kChooseTiling;
  }

 private:
  static constexpr int kAutomatic = 0, kBatched = 1, kPortable = 2, kHopper = 3, kFirstTiling = 4;

  std::int64_t code_;
  const char* obstacle_ = nullptr;
};

}  // namespace epifuse::binding
