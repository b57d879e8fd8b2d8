// Arithmetic on views, for host and device.
#pragma once

#include "epifuse/view.hpp"
#include "kernels/activations/number.hpp"

namespace epifuse {

template <class Integer>
EPIFUSE_INLINE constexpr Integer ceil_div(Integer a, std::type_identity_t<Integer> b) {
  return (a + b - 1) / b;
}

constexpr int size_of(DType dtype) {
  constexpr int kBytes[] = {4, 2, 2, 8, 4, 8, 1};
  return kBytes[static_cast<int>(dtype)];
}

constexpr const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float64", "int32", "int64", "uint8"};
  return kNames[static_cast<int>(dtype)];
}

constexpr bool computes_in(DType dtype) { return dtype <= DType::bfloat16; }

inline std::int64_t count(const View& view) {
  std::int64_t elements = view ? 1 : 0;
  for (int axis = 0; axis < view.rank; ++axis) elements *= view.shape[axis];
  return elements;
}

inline bool aligned(const void* data, int bytes) { return reinterpret_cast<std::uintptr_t>(data) % bytes == 0; }

// Calls body(T{}) with the element type of a computing dtype.
#if defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
template <class Body>
EPIFUSE_INLINE void with_element(DType dtype, Body body) {
  if (dtype == DType::float32) {
    body(float{});
  } else if (dtype == DType::float16) {
    body(Half{});
  } else {
    body(BFloat{});
  }
}

// A small operand whose dtype is known only at run time. It reads as `missing` if it was left out.
struct Scalars {
  void* data = nullptr;
  std::int64_t stride = 0;
  DType dtype = DType::float32;

  Scalars() = default;
  explicit Scalars(const View& view) : data(view ? view.data : nullptr), stride(view.strides[0]), dtype(view.dtype) {}

  [[nodiscard]] EPIFUSE_INLINE float get(std::int64_t index, std::int64_t offset = 0, float missing = 0) const {
    if (data == nullptr) return missing;
    const std::int64_t at = index * stride + offset;
    switch (dtype) {
      case DType::float32:
        return static_cast<const float*>(data)[at];
      case DType::float16:
        return widen(static_cast<const Half*>(data)[at]);
      case DType::bfloat16:
        return widen(static_cast<const BFloat*>(data)[at]);
      case DType::float64:
        return static_cast<float>(static_cast<const double*>(data)[at]);
      case DType::int32:
        return static_cast<float>(static_cast<const std::int32_t*>(data)[at]);
      case DType::int64:
        return static_cast<float>(static_cast<const std::int64_t*>(data)[at]);
      default:
        return static_cast<const std::uint8_t*>(data)[at];
    }
  }

  // For computing dtypes only.
  EPIFUSE_INLINE void set(std::int64_t index, std::int64_t offset, float x) const {
    const std::int64_t at = index * stride + offset;
    if (dtype == DType::float32) {
      static_cast<float*>(data)[at] = x;
    } else if (dtype == DType::float16) {
      static_cast<Half*>(data)[at] = narrow<Half>(x);
    } else {
      static_cast<BFloat*>(data)[at] = narrow<BFloat>(x);
    }
  }
};

}  // namespace epifuse
