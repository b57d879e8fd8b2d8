#include "core/kernel.cuh"
#include "kernels/embedding/sinusoid.hpp"

namespace epifuse {

// A thread for each frequency of each row, and one more for the zero that ends an odd row.
EPIFUSE_KERNEL(timestep_embedding, 0, Sinusoid, __launch_bounds__(Sinusoid::kBlock)) {
  const std::int64_t thread = std::int64_t{blockIdx.x} * Sinusoid::kBlock + threadIdx.x;
  const std::int64_t row = thread / (p.half + p.odd), index = thread - row * (p.half + p.odd);
  if (row >= p.rows) return;
  if (index == p.half) return p.write(row, 2 * p.half, 0.F);
  const float angle = p.angle(p.t.get(row), p.frequency(index));
  p.write(row, p.sin_start + index, sinf(angle));
  p.write(row, p.cos_start + index, cosf(angle));
}

}  // namespace epifuse
