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
                                            "generated",
                                            "generated_backward",
                                            "ampere"};

inline std::array<std::atomic<std::int64_t>, kKernelNames.size()> launch_counts{};

inline std::atomic<std::int64_t> compilations = 0;

// A bit for each kernel that this thread has run since it was last cleared.
inline thread_local unsigned recent_kernels = 0;

inline thread_local bool is_in_trial = false;  // whose kernels are not counted

inline void count_launch(Kernel kernel) {
  if (is_in_trial) return;
  recent_kernels |= 1U << static_cast<int>(kernel);
  launch_counts[static_cast<int>(kernel)].fetch_add(1, std::memory_order_relaxed);
}

}  // namespace epifuse
