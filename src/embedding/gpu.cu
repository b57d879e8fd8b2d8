#include "core/launch.cuh"
#include "embedding/sinusoid.hpp"

namespace epifuse::cuda {
namespace {

constexpr int kBlock = 128;

// A thread for each frequency of each row, and one more for the zero that ends an odd row.
__global__ __launch_bounds__(kBlock) void timestep_embedding(const Sinusoid p) {
  const std::int64_t thread = std::int64_t{blockIdx.x} * kBlock + threadIdx.x;
  const std::int64_t row = thread / (p.half + p.odd), index = thread - row * (p.half + p.odd);
  if (row >= p.rows) return;
  if (index == p.half) return p.write(row, 2 * p.half, 0.F);
  const float angle = p.angle(p.t.get(row), p.frequency(index));
  p.write(row, p.sin_start + index, sinf(angle));
  p.write(row, p.cos_start + index, cosf(angle));
}

}  // namespace

void embed(const Sinusoid& sinusoid, const Context& context) {
  launch(timestep_embedding, context, blocks_for(sinusoid.rows * (sinusoid.half + sinusoid.odd), kBlock), kBlock,
         sinusoid);
}

}  // namespace epifuse::cuda
