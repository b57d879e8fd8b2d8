#include "torch/route.hpp"

#include <algorithm>

namespace epifuse::binding {

using gemm::Loop;

Route::Route(std::int64_t code, const Call& call, DType dtype, bool is_batched)
    : code_(code), call_(call), gpu_(gpu_for_routes(call)), dtype_(dtype), loop_(gemm::loop_of(gpu_)) {
  require(code >= kAutomatic && code < kFirstAmpereTiling + std::ssize(gemm::kWarpTilings), "route is unknown");
  if (is_forced(code)) loop_ = code == kAmpere || code >= kFirstAmpereTiling ? Loop::ampere : Loop::hopper;
  consider(gemm::obstacle(loop_, gpu_of(call.context()), dtype));
  if (code == kPortable) consider("portable was asked for, or eager sums in float16");
  if (code == kBatched && is_batched)
    consider("eager multiplies batch by batch, as x is strided and the weight frozen");
}

void Route::must_match(const Product& product) {
  const auto& [x, weight, has_bias, by_rows] = product;
  prefer(by_rows || gemm::matches_cublas(x.shape[0], x.shape[1], weight.shape[0]),
         "cuBLAS may sum in another order at this shape");
  if (obstacle_ == nullptr && !is_forced(code_) && !needs_no_trial()) unproved_.push_back(product);
}

// Going backward the Hopper loop sums the bias in an order of its own, so a clock may not choose it.
bool Route::is_timed(bool is_backward) const {
  return obstacle_ == nullptr && !is_forced(code_) &&
         (loop_ == Loop::ampere || !(is_backward || gemm::is_measured(gpu_)));
}

int Route::forced_tiling(bool is_backward) const {
  if (code_ < kFirstTiling || (is_backward && loop_ == Loop::hopper)) return gemm::Choice::kAny;
  const auto index = static_cast<int>(code_ - (loop_ == Loop::hopper ? kFirstTiling : kFirstAmpereTiling));
  if (!is_backward) return index;
  const auto pace = [](const gemm::WarpTiling& tiling) { return std::pair(tiling.is_async(), tiling.depth); };
  const auto& all = gemm::kBackwardWarpTilings;
  return static_cast<int>(std::ranges::find(all, pace(gemm::kWarpTilings[index]), pace) - all.begin());
}

std::optional<gemm::Choice> Route::choose(const Race& race) {
  if (obstacle_ != nullptr && is_forced(code_)) {
    refuse(Code::unsupported, "the %s route cannot run this call: %s", loop_ == Loop::hopper ? "hopper" : "ampere",
           obstacle_);
  }
  int tiling = forced_tiling(race.is_backward);
  if (is_timed(race.is_backward)) {
    const auto tilings = [&] {
      return loop_ == Loop::hopper ? std::vector{choose_tiling(loop_, race.shape, false, gpu_)}
                                   : tilings_of(loop_, race.is_backward, gpu_);
    };
    const int job = 4 * static_cast<int>(dtype_) + (race.is_backward ? 2 : 0) + (race.saves ? 1 : 0);
    tiling = fastest(call_, loop_, race.shape, job, tilings, race.attempt);
    prefer(tiling != kWithCublas, "ours has not been timed as faster than cuBLAS at this shape");
  } else if (obstacle_ == nullptr && !is_forced(code_)) {
    prefer(race.pays(race.shape, gpu_), "cuBLAS is faster at this shape");
  }
  for (const Product& product : unproved_) {
    prefer(obstacle_ != nullptr || has_matched(call_, loop_, product),
           "ours has not matched cuBLAS's bits at this shape");
  }
  last_obstacle = obstacle_;
  return obstacle_ == nullptr ? std::optional(gemm::Choice{loop_, tiling}) : std::nullopt;
}

}  // namespace epifuse::binding
