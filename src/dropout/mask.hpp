// The mask that PyTorch's dropout draws for a dense tensor on a GPU, without the pass over that tensor.
#pragma once

#include "core/philox.hpp"
#include "epifuse/context.hpp"

namespace epifuse::cuda {

// Eager deals vectors of 16 bytes to its threads in turn. Each thread has a Philox sequence of its own, and draws from
// it once for every quad of elements.
struct DropoutMask {
  static constexpr int kBlock = 256;

  std::uint32_t* mask;  // a byte for each element
  std::uint32_t quads, quads_per_vector, eagers_threads;
  std::uint64_t seed, first_draw;
  float keep;

  [[nodiscard]] EPIFUSE_INLINE std::uint32_t of_quad(std::uint32_t quad) const {
    const std::uint32_t vector = quad / quads_per_vector;
    const std::uint32_t draw = vector / eagers_threads * quads_per_vector + quad % quads_per_vector;
    const RandomWords random = philox(seed, first_draw + draw, vector % eagers_threads);
    std::uint32_t bytes = 0;
    EPIFUSE_UNROLL
    for (int i = 0; i < 4; ++i) {
      bytes |= (static_cast<float>(random.words[i]) * 0x1p-32F + 0x1p-33F < keep ? 1U : 0U) << 8 * i;
    }
    return bytes;
  }
};

}  // namespace epifuse::cuda
