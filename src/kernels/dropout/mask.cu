#include "core/kernel.cuh"
#include "core/philox.hpp"
#include "kernels/dropout/mask.hpp"

namespace epifuse::cuda {

template <int kDraws>
__device__ void draw_mask(const DropoutMask& p) {
  struct alignas(4 * kDraws) Bytes {
    std::uint32_t quads[kDraws];
  };
  const std::uint32_t thread = blockIdx.x * DropoutMask::kBlock + threadIdx.x;
  std::uint64_t draw = p.first_draw;
  for (std::uint32_t vector = thread; vector < p.vectors; vector += gridDim.x * DropoutMask::kBlock) {
    Bytes bytes{};
#pragma unroll
    for (std::uint32_t& quad : bytes.quads) {
      const RandomWords random = philox(p.seed, draw++, thread);
#pragma unroll
      for (int i = 0; i < 4; ++i) quad |= random.words[i] < p.keep_below ? 1U << 8 * i : 0U;
    }
    static_cast<Bytes*>(p.mask)[vector] = bytes;
  }
}

// For elements of 32 bits, and of 16.
EPIFUSE_KERNEL(dropout_mask, 0, DropoutMask, __launch_bounds__(DropoutMask::kBlock)) { draw_mask<1>(p); }
EPIFUSE_KERNEL(dropout_mask, 1, DropoutMask, __launch_bounds__(DropoutMask::kBlock)) { draw_mask<2>(p); }

}  // namespace epifuse::cuda
