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
  for (const MaybeTensor& tensor : tensors) {
    if (tensor && is_simple(*tensor)) elements += room_for(*tensor);
  }
  if (elements > 0) shared_ = call_.empty(dtype_, std::span(&elements, 1));
}

Tensor Autocast::cast(const char* name, const Tensor& tensor) {
  View model = call_.view(name, tensor);
  if (model.dtype == dtype_ || !computes_in(model.dtype)) return tensor;
  if (!is_simple(tensor)) return eager::to(call_, tensor, type_);
  if (casts_.size == cuda::Casts::kMost) launch();
  model.dtype = dtype_;
  Tensor result = shared_ ? eager::part(*shared_, used_, tensor) : call_.empty(model);
  if (shared_) used_ += room_for(tensor);
  // The strides of short axes tell a convolution whether a weight of one tap is channels-last.
  if (!shared_ && tensor.dim() > 3) result = eager::part(result, 0, tensor);
  casts_.jobs[casts_.size++] = {static_cast<const float*>(model.data), result.data_ptr(), count(model)};
  return result;
}

void Autocast::launch() {
  cuda::cast(casts_, dtype_, call_.context());
  casts_ = {};
}

Tensors cast_all(const Tensors& tensors, ScalarType type) {
  require(!tensors.empty(), "there is nothing to cast");
  const Call call(tensors.front());
  Autocast autocast(call, type);
  Tensors results;
  for (const Tensor& tensor : tensors) {
    require(tensor.scalar_type() == ScalarType::Float && type != ScalarType::Float,
            "only float32 is cast, and to 16 bits");
    results.push_back(autocast.cast("weight", tensor));
  }
  autocast.launch();
  return results;
}

namespace {

template <class Library>
void implement(Library& library) {
  library.impl("cast", boxed<cast_all>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
