#include "core/kernel.cuh"
#include "kernels/loss/cross_entropy.hpp"

namespace epifuse::cuda {
namespace {

constexpr int kBlock = CrossEntropy::kBlock, kVector = CrossEntropy::kVector;

// Calls `visit(column, element)` on this thread's share of the row, in eager's order. If `out` is set, the elements
// are then written there.
template <class Visit>
__device__ __forceinline__ void for_each_column(const CrossEntropy& p, void* out, Visit visit) {
  const std::int64_t start = std::int64_t{blockIdx.x} * p.width;
  const auto take = [&]<class Bits>(Bits, int column) {
    Bits bits = __ldg(reinterpret_cast<const Bits*>(static_cast<const Element*>(p.logits) + start + column));
    Element elements[sizeof(Bits) / sizeof(Element)];
    memcpy(elements, &bits, sizeof(bits));
#pragma unroll
    for (int at = 0; at < static_cast<int>(sizeof(Bits) / sizeof(Element)); ++at) visit(column + at, elements[at]);
    memcpy(&bits, elements, sizeof(bits));
    if (out != nullptr) *reinterpret_cast<Bits*>(static_cast<Element*>(out) + start + column) = bits;
  };
  const int thread = threadIdx.x, shift = start % kVector, head = shift == 0 ? 0 : kBlock - shift;
  const int tail = p.width - (p.width - head) % (kVector * kBlock);
  if (shift > 0 && thread >= shift) take(std::uint16_t{}, thread - shift);
#pragma unroll 8
  for (int column = head + kVector * thread; column < tail; column += kVector * kBlock) take(uint2{}, column);
  for (int column = tail + thread; column < p.width; column += kBlock) take(std::uint16_t{}, column);
}

// A tree in each warp, and one over the warps. Every thread gets the result.
template <class Join>
__device__ __forceinline__ float across_block(float x, float (&warps)[kBlock / 32], Join join) {
  const auto across_warp = [&](float own) {
#pragma unroll
    for (int offset = 16; offset > 0; offset /= 2) own = join(own, __shfl_xor_sync(kAllLanes, own, offset));
    return own;
  };
  x = across_warp(x);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  return across_warp(warps[threadIdx.x % 32]);
}

}  // namespace

EPIFUSE_KERNEL(cross_entropy, 0, CrossEntropy, __launch_bounds__(kBlock)) {
  __shared__ float maxima[kBlock / 32], sums[kBlock / 32];
  float most = -INFINITY, sum = 0;
  for_each_column(p, p.out, [&](int, Element x) { most = fmaxf(most, widen(x)); });
  most = across_block(most, maxima, [](float a, float b) { return fmaxf(a, b); });
  for_each_column(p, nullptr, [&](int, Element x) { sum += expf(widen(x) - most); });
  sum = across_block(sum, sums, [](float a, float b) { return a + b; });
  if (threadIdx.x > 0) return;
  const std::int64_t row = blockIdx.x, target = p.targets[row];
  const bool is_a_class = target >= 0 && target < p.width;
  const float logit = is_a_class ? widen(static_cast<const Element*>(p.logits)[row * p.width + target]) : most;
  p.statistics[2 * row] = most;
  p.statistics[2 * row + 1] = logf(sum);
  p.picked[row] = logit - most - logf(sum);
  p.classes[row] = target == p.ignored ? CrossEntropy::kIgnored : is_a_class ? 0 : 1;
}

EPIFUSE_KERNEL(cross_entropy_backward, 0, CrossEntropy, __launch_bounds__(kBlock)) {
  const std::int64_t row = blockIdx.x, target = p.targets[row];
  const float most = p.statistics[2 * row], log_sum = p.statistics[2 * row + 1], grad = p.picked[row];
  for_each_column(p, p.out, [&](int column, Element& x) {
    x = narrow<Element>(fmaf(-expf(widen(x) - most - log_sum), grad, column == target ? grad : 0.F));
  });
}

}  // namespace epifuse::cuda
