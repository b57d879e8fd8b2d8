// The mask that PyTorch's dropout draws for a dense tensor on a GPU, without the pass over that tensor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ranges>

namespace epifuse::cuda {

// As in eager, vectors of 16 bytes are dealt to the threads in turn. Each thread has a Philox sequence of its own, and
// draws from it once for every four elements.
struct DropoutMask {
  static constexpr int kBlock = 256;

  void* mask;  // a byte for each element
  std::uint32_t vectors, keep_below;
  std::uint64_t seed, first_draw;
};

// The first random word that is dropped. Eager makes each word a float in (0, 1], and keeps those below `keep`.
inline std::uint32_t first_dropped(float keep) {
  const auto is_kept = [&](std::uint32_t word) { return static_cast<float>(word) * 0x1p-32F + 0x1p-33F < keep; };
  return *std::ranges::partition_point(std::views::iota(0U, UINT32_MAX), is_kept);
}

}  // namespace epifuse::cuda
