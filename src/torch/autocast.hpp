// Autocast for several operands, in one launch where it can be.
#pragma once

#include "kernels/copy/copy.hpp"
#include "torch/call.hpp"

namespace epifuse::binding {

// Float32 tensors get their new memory at once, and their values from `launch`.
class Autocast {
 public:
  Autocast(const Call& call, ScalarType type) : call_(call), type_(type), dtype_(dtype_of("dtype", type)) {}

  // From now on casts share one allocation, with room for these. Such casts may not be an operator's results.
  void reserve(std::span<const MaybeTensor> tensors);

  Tensor cast(const char* name, const Tensor& tensor);
  void launch();

 private:
  [[nodiscard]] bool is_simple(const Tensor& tensor) const;

  const Call& call_;
  ScalarType type_;
  DType dtype_;
  cuda::Casts casts_;
  MaybeTensor shared_;
  std::int64_t used_ = 0;
};

// From float32 to 16 bits, each with memory of its own.
Tensors cast_all(const Tensors& tensors, ScalarType type);

}  // namespace epifuse::binding
