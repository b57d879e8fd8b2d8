// The elements that a thread moves in one access, as lanes that activations can work on.
#pragma once

#include "kernels/activations/lanes.hpp"

namespace epifuse::cuda {

// kWidth is 1, or as many as fill 16 bytes.
template <class T, int kWidth>
struct Vector {
  using Lanes = std::conditional_t<sizeof(T) == 2 && (kWidth > 1), Two<T>, One<T>>;
  static constexpr int kCount = kWidth / Lanes::kLanes;

  Lanes lanes[kCount];

  static __device__ __forceinline__ Vector load(const T* from) {
    if constexpr (kWidth == 1) {
      return {{{widen(*from)}}};
    } else {
      return of(__ldg(reinterpret_cast<const uint4*>(from)));
    }
  }

  static __device__ __forceinline__ Vector of(uint4 bits) {
    Vector vector;
    memcpy(&vector, &bits, sizeof(bits));
    return vector;
  }

  static __device__ __forceinline__ Vector from(const float (&floats)[kWidth]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kCount; ++i) vector.lanes[i] = Lanes::from(floats + i * Lanes::kLanes);
    return vector;
  }

  __device__ __forceinline__ void widen_to(float (&floats)[kWidth]) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) floats[i] = lanes[i / Lanes::kLanes][i % Lanes::kLanes];
  }

  __device__ __forceinline__ void store(T* to) const {
    if constexpr (kWidth == 1) {
      *to = narrow<T>(lanes[0].value);
    } else {
      uint4 bits;
      memcpy(&bits, this, sizeof(bits));
      __stwb(reinterpret_cast<uint4*>(to), bits);
    }
  }

  __device__ __forceinline__ void operator+=(const Vector& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) lanes[i] = lanes[i] + other.lanes[i];
  }
};

// Takes the front of a queue held in registers, which a loop that is not unrolled cannot index.
template <class Item, int N>
__device__ __forceinline__ Item pop(Item (&queue)[N]) {
  const Item front = queue[0];
#pragma unroll
  for (int i = 1; i < N; ++i) queue[i - 1] = queue[i];
  return front;
}

}  // namespace epifuse::cuda
