// An activation alone, on contiguous data. A kernel for each, with no branch, starts half a microsecond sooner than the
// general one: as soon as PyTorch's own.
#pragma once

#include <array>

#include "activations/epilogue.hpp"
#include "core/launch.cuh"
#include "core/vector.cuh"
#include "elementwise/walk.hpp"

namespace epifuse::cuda {

template <class T>
struct Flat {
  static constexpr int kWidth = kVectorBytes / sizeof(T);

  const T* x;
  T* out;
  unsigned size;
};

template <class T, class A>
__global__ __launch_bounds__(kElementwiseBlock) void activate_flat(const Flat<T> p) {
  const unsigned first = (blockIdx.x * kElementwiseBlock + threadIdx.x) * Flat<T>::kWidth;
  if (first >= p.size) return;
  auto x = Vector<T, Flat<T>::kWidth>::load(p.x + first);
  activate<Chosen<A>>({}, x.lanes);
  x.store(p.out + first);
}

template <class T, class... A>
void launch_flat(activations::List<A...> /*all*/, const Walk& walk, const Context& context) {
  const std::array kernels = {activate_flat<T, A>...};
  const Flat<T> p{static_cast<const T*>(walk.data[kX]), static_cast<T*>(walk.data[kOut]),
                  static_cast<unsigned>(walk.shape[0])};
  launch(kernels[static_cast<int>(walk.epilogue.activation)], context,
         blocks_for(p.size, kElementwiseBlock * Flat<T>::kWidth), kElementwiseBlock, p);
}

}  // namespace epifuse::cuda
