// An activation alone, on contiguous data. A kernel for each, with no branch, starts half a microsecond sooner than the
// general one: as soon as PyTorch's own.
#include "core/kernel.cuh"
#include "core/vector.cuh"
#include "kernels/activations/epilogue.hpp"
#include "kernels/elementwise/parameters.hpp"

namespace epifuse::cuda {

// A variant past the last activation is empty.
template <int kVariant, class... All>
__device__ __forceinline__ void activate_flat(activations::List<All...> all, const FlatParameters& p) {
  static_assert(sizeof...(All) <= 16);
  constexpr int kWidth = kVectorBytes / sizeof(Element);
  const unsigned first = (blockIdx.x * kElementwiseBlock + threadIdx.x) * kWidth;
  if (kVariant >= sizeof...(All) || first >= p.size) return;
  auto x = Vector<Element, kWidth>::load(static_cast<const Element*>(p.x) + first);
  activate<decltype(all)>(Activation{kVariant}, x.lanes);
  x.store(static_cast<Element*>(p.out) + first);
}

#define EPIFUSE_FLAT(variant)                                                                    \
  EPIFUSE_KERNEL(activate_flat, variant, FlatParameters, __launch_bounds__(kElementwiseBlock)) { \
    activate_flat<variant>(activations::All{}, p);                                               \
  }

EPIFUSE_VARIANTS_16(EPIFUSE_FLAT)

}  // namespace epifuse::cuda
