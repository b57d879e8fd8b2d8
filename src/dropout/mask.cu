#include "core/kernel.cuh"
#include "dropout/mask.hpp"

namespace epifuse::cuda {

EPIFUSE_KERNEL(dropout_mask, 0, DropoutMask, __launch_bounds__(DropoutMask::kBlock)) {
  const std::uint32_t quad = blockIdx.x * DropoutMask::kBlock + threadIdx.x;
  if (quad < p.quads) p.mask[quad] = p.of_quad(quad);
}

}  // namespace epifuse::cuda
