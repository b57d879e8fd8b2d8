// The log-probability of one class in each row of 16-bit logits, as eager works it out from their float32 copy.
#pragma once

#include <cstdint>

namespace epifuse::cuda {

// A block for each row. All is contiguous, and the logits are aligned to kVector elements, as that copy would be.
struct CrossEntropy {
  static constexpr int kBlock = 1024, kVector = 4;
  static constexpr int kLeastClasses = 12288;  // eager has other kernels for fewer
  static constexpr std::int64_t kIgnored = -100;

  const void* logits;
  void* out;  // going forward a copy of them, or null. Going backward their gradient, which may take their place
  const std::int64_t* targets;
  float* statistics;  // for each row, its maximum and the logarithm of its sum
  float* picked;      // the log-probabilities, or going backward their gradients
  // For nll_loss on `picked`, which has one class: 0, kIgnored, or for a target that is out of range 1.
  std::int64_t* classes;
  std::int64_t ignored;
  int width;
};

}  // namespace epifuse::cuda
