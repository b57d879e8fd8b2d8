#include "torch/autocast.hpp"

#include "torch/eager.hpp"

namespace epifuse::binding {
namespace {

// In 16-bit elements. Each cast is aligned as one of its own would be, so that cuBLAS picks the same kernel.
std::int64_t room_for(const Tensor& tensor) { return ceil_div(tensor.numel(), 256) * 256; }

}  // namespace

bool Autocast::is_simple(const Tensor& tensor) const {
  return tensor.scalar_type() == ScalarType::Float && size_of(dtype_) == 2 && tensor.is_cuda() &&
         tensor.is_contiguous() && tensor.numel() % 4 == 0 && aligned(tensor.data_ptr(), 16);
}

void Autocast::reserve(std::span<const MaybeTensor> tensors) {
  std::int64_t elements = 0;
  int jobs = casts_.size;
  for (const MaybeTensor& tensor : tensors) {
    if (tensor && is_simple(*tensor) && jobs++ < cuda::Casts::kMost) elements += room_for(*tensor);
  }
  if (elements > 0) shared_ = call_.empty(dtype_, std::span(&elements, 1));
}

Tensor Autocast::cast(const char* name, const Tensor& tensor) {
  View model = call_.view(name, tensor);
  if (model.dtype == dtype_ || !computes_in(model.dtype)) return tensor;
  if (!is_simple(tensor) || casts_.size == cuda::Casts::kMost) return eager::to(call_, tensor, type_);
  model.dtype = dtype_;
  Tensor result = shared_ ? eager::part(*shared_, used_, tensor) : call_.empty(model);
  if (shared_) used_ += room_for(tensor);
  casts_.jobs[casts_.size++] = {static_cast<const float*>(model.data), result.data_ptr(), count(model)};
  return result;
}

void Autocast::launch() const {
  if constexpr (kHasCuda) cuda::cast(casts_, dtype_, call_.context());
}

}  // namespace epifuse::binding
