// Counts of the kernels run, so that tests and reports can tell which route a call took.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace epifuse {

enum class Kernel : std::uint8_t {
  elementwise,
  elementwise_backward,
  linear,
  linear_backward,
  multi_linear,
  norm_conv1d,
  norm_conv1d_backward,
  timestep_embedding,
  swoosh,
  swoosh_backward,
  dropout_mask,
  cross_entropy,
  cross_entropy_backward,
  batch_statistics,
  generated,
  generated_backward,
  ampere,  // as well as its own kernel, for each launch of that loop
};

inline constexpr std::array kKernelNames = {"elementwise",
                                            "elementwise_backward",
                                            "linear",
                                            "linear_backward",
                                            "multi_linear",
                                            "norm_conv1d",
                                            "norm_conv1d_backward",
                                            "timestep_embedding",
                                            "swoosh",
                                            "swoosh_backward",
                                            "dropout_mask",
                                            "cross_entropy",
                                            "cross_entropy_backward",
                                            "batch_statistics",
                                            "generated",
                                            "generated_backward",
                                            "ampere"};

inline std::array<std::atomic<std::int64_t>, kKernelNames.size()> launch_counts{};

inline std::atomic<std::int64_t> compilations = 0, replays = 0;

// A bit for each kernel that this thread has run since it was last cleared, and after those one for a replay.
inline thread_local unsigned recent_kernels = 0;

inline thread_local bool is_in_trial = false;  // whose kernels are not counted

using Tally = std::array<int, kKernelNames.size()>;

inline thread_local Tally* recorded_launches = nullptr;  // while this thread records: they count at each replay

inline void count_launch(Kernel kernel, int times = 1) {
  const auto place = static_cast<int>(kernel);
  if (is_in_trial || times == 0) return;
  if (recorded_launches != nullptr) {
    (*recorded_launches)[place] += times;
    return;
  }
  recent_kernels |= 1U << place;
  launch_counts[place].fetch_add(times, std::memory_order_relaxed);
}

inline void count_replay(const Tally& launches) {
  for (std::size_t place = 0; place < launches.size(); ++place)
    count_launch(static_cast<Kernel>(place), launches[place]);
  recent_kernels |= 1U << launches.size();
  replays.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace epifuse
