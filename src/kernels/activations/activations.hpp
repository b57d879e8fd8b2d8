// Every activation, once.
//
// `forward` takes lanes (lanes.hpp) and rounds where eager does; the order of its float operations is that of PyTorch's
// CUDA kernel, since another order gives other bits. `backward` is grad * f'(z), with functions from M (math.hpp).
#pragma once

#include "kernels/activations/lanes.hpp"

namespace epifuse::activations {

struct Identity {
  static constexpr const char* kName = "identity";
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return z;
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float /*z*/, float grad) {
    return grad;
  }
};

struct Relu {
  static constexpr const char* kName = "relu";
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return each([](float x) { return x <= 0.F ? 0.F : x; }, z);
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    return z <= 0.F ? 0.F : grad;
  }
};

struct Silu {
  static constexpr const char* kName = "silu";
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return each([](float x) { return V::Math::divide(x, 1.F + V::Math::exp(-x)); }, z);
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    const float s = logistic<M>(z);
    return grad * s * (1.F + z * (1.F - s));
  }
};

struct Sigmoid {
  static constexpr const char* kName = "sigmoid";
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return each([](float x) { return logistic<typename V::Math>(x); }, z);
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    const float s = logistic<M>(-fabsf(z));
    return grad * s * (1.F - s);
  }
};

struct Tanh {
  static constexpr const char* kName = "tanh";
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return each([](float x) { return EPIFUSE_PRECISE(tanh)(x); }, z);
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    return Sigmoid::backward<M>(2.F * z, 4.F) * grad;
  }
};

struct Gelu {
  static constexpr const char* kName = "gelu";
  static constexpr float kSqrtHalf = 0.70710678118654752F, kNormalPeak = 0.3989422804014327F;
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return each([](float x) { return product(x * 0.5F, 1.F + EPIFUSE_PRECISE(erf)(x * kSqrtHalf)); }, z);
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    return grad * (0.5F * (1.F + EPIFUSE_PRECISE(erf)(z * kSqrtHalf)) + z * kNormalPeak * M::exp(-0.5F * z * z));
  }
};

struct GeluTanh {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr float kScale = 0.7978845608028654F, kCubic = 0.044715F;
  static EPIFUSE_INLINE float inner(float x) { return kScale * (x + kCubic * (x * x * x)); }
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return each([](float x) { return product(0.5F * x, 1.F + V::Math::tanh_near_one(inner(x))); }, z);
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    const float twice = 2.F * inner(z), small = logistic<M>(-fabsf(twice));
    const float slope = 2.F * kScale * (1.F + 3.F * kCubic * z * z);
    return grad * ((twice < 0.F ? small : 1.F - small) + z * small * (1.F - small) * slope);
  }
};

struct QuickGelu {
  static constexpr const char* kName = "quick_gelu";
  static constexpr float kScale = 1.702F;
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return z * Sigmoid::forward(times(z, kScale));
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    return Silu::backward<M>(kScale * z, grad);
  }
};

struct Softsign {
  static constexpr const char* kName = "softsign";
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return each([](float x, float below) { return V::Math::ratio(x, below); }, z, abs(z) + V::all(1.F));
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    const float reciprocal = M::divide(1.F, 1.F + fabsf(z));
    return grad * reciprocal * reciprocal;
  }
};

struct Atan {
  static constexpr const char* kName = "atan";
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    return each([](float x) { return V::Math::atan(x); }, z);
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    return M::divide(grad, 1.F + z * z);
  }
};

inline constexpr float kSwooshLeak = 0.08F;

template <class Side>
struct Swoosh {
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
    const V soft = each([](float x) { return softplus<typename V::Math>(x); }, z - V::all(Side::kShift));
    return minus(soft - times(z, kSwooshLeak), Side::kOffset);
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    return grad * (logistic<M>(z - Side::kShift) - kSwooshLeak);
  }
};

struct SwooshL : Swoosh<SwooshL> {
  static constexpr const char* kName = "swoosh_l";
  static constexpr float kShift = 4.F, kOffset = 0.035F;
};

struct SwooshR : Swoosh<SwooshR> {
  static constexpr const char* kName = "swoosh_r";
  static constexpr float kShift = 1.F, kOffset = 0.313261687F;
};

struct Mish {
  static constexpr const char* kName = "mish";
  template <class V>
  static EPIFUSE_INLINE V forward(V z) {
#if defined(__CUDA_ARCH__)
    return each([](float x) { return product(x, tanhf(log1pf(expf(x)))); }, z);
#else
    return each([](float x) { return x * host::tanh(softplus<typename V::Math>(x)); }, z);
#endif
  }
  template <class M>
  static EPIFUSE_INLINE float backward(float z, float grad) {
    const float soft = softplus<M>(z);
    return grad * (EPIFUSE_PRECISE(tanh)(soft) + Tanh::backward<M>(soft, z * logistic<M>(z)));
  }
};

template <class... Members>
struct List {};

// An activation's number is its place here, and compiled graphs store it: add at the end.
using All =
    List<Identity, Relu, Silu, Sigmoid, Tanh, Gelu, GeluTanh, QuickGelu, Softsign, Atan, SwooshL, SwooshR, Mish>;

// What the fast kernels take on the value side. Each member makes all of them larger.
using FastValues = List<Identity, Softsign>;

}  // namespace epifuse::activations
