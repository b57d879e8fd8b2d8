// The GPU kernels of k2's Swoosh. They work on quads, since four elements fill a float32 access.
#include "core/kernel.cuh"
#include "core/philox.hpp"
#include "kernels/swoosh/swoosh.hpp"

namespace epifuse::cuda {
namespace {

constexpr int kBlock = SwooshParameters::kBlock, kQuadsPerThread = SwooshParameters::kQuadsPerThread;

template <class T>
struct alignas(4 * sizeof(T)) Quad {
  T items[4];
};

// Only the last block, and calls with a misaligned pointer, go element by element.
template <bool kWhole>
struct Access {
  std::int64_t size;

  __device__ std::int64_t quad(int step) const {
    return (std::int64_t{blockIdx.x} * kQuadsPerThread + step) * kBlock + threadIdx.x;
  }

  template <class T>
  __device__ Quad<T> load(const T* from, int step) const {
    if constexpr (kWhole) return reinterpret_cast<const Quad<T>*>(from)[quad(step)];
    Quad<T> loaded{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (4 * quad(step) + i < size) loaded.items[i] = from[4 * quad(step) + i];
    }
    return loaded;
  }

  template <class T>
  __device__ void store(T* to, int step, const Quad<T>& stored) const {
    if constexpr (kWhole) {
      reinterpret_cast<Quad<T>*>(to)[quad(step)] = stored;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (4 * quad(step) + i < size) to[4 * quad(step) + i] = stored.items[i];
      }
    }
  }
};

template <class T, bool kWhole>
__device__ void forward(const SwooshParameters& p, Access<kWhole> access) {
  Quad<T> x[kQuadsPerThread];
#pragma unroll
  for (int step = 0; step < kQuadsPerThread; ++step) x[step] = access.load(static_cast<const T*>(p.narrow), step);
  const std::uint64_t key = p.codes != nullptr ? *p.seed : 0;
  RandomWords random{};
#pragma unroll
  for (int step = 0; step < kQuadsPerThread; ++step) {
    SwooshRule::Point points[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) points[i] = p.rule.at(widen(x[step].items[i]));
    Quad<float> floats;
    if (p.derivative != nullptr) {
#pragma unroll
      for (int i = 0; i < 4; ++i) floats.items[i] = points[i].sigmoid - activations::kSwooshLeak;
      access.store(p.derivative, step, floats);
    }
    if (p.codes != nullptr) {
      if (step % 2 == 0) random = philox(key, access.quad(step));
      Quad<std::uint8_t> codes;
#pragma unroll
      for (int i = 0; i < 4; ++i) codes.items[i] = p.rule.train(points[i], random.half(step % 2 * 4 + i));
      access.store(p.codes, step, codes);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) floats.items[i] = points[i].y;
    access.store(p.wide, step, floats);
  }
}

template <class T, bool kWhole>
__device__ void backward(const SwooshParameters& p, Access<kWhole> access) {
  Quad<float> grads[kQuadsPerThread];
  Quad<std::uint8_t> codes[kQuadsPerThread];
#pragma unroll
  for (int step = 0; step < kQuadsPerThread; ++step) {
    grads[step] = access.load(p.wide, step);
    codes[step] = access.load(p.codes, step);
  }
#pragma unroll
  for (int step = 0; step < kQuadsPerThread; ++step) {
    Quad<T> grad_x;
#pragma unroll
    for (int i = 0; i < 4; ++i) grad_x.items[i] = narrow<T>(grads[step].items[i] * p.rule.slope(codes[step].items[i]));
    access.store(static_cast<T*>(p.narrow), step, grad_x);
  }
}

}  // namespace

EPIFUSE_KERNEL(k2_swoosh, 0, SwooshParameters, __launch_bounds__(kBlock)) {
  blockIdx.x < p.whole_blocks ? forward<Element>(p, Access<true>{p.size}) : forward<Element>(p, Access<false>{p.size});
}

EPIFUSE_KERNEL(k2_swoosh, 1, SwooshParameters, __launch_bounds__(kBlock)) {
  blockIdx.x < p.whole_blocks ? backward<Element>(p, Access<true>{p.size})
                              : backward<Element>(p, Access<false>{p.size});
}

}  // namespace epifuse::cuda
