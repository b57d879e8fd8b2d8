#include "core/launches.hpp"
#include "driver/prebuilt.hpp"
#include "kernels/dropout/mask.hpp"
#include "torch/call.hpp"

namespace epifuse::binding {
namespace {

using cuda::DropoutMask;

Tensor dropout_mask(const Tensor& x, double keep, std::int64_t seed, std::int64_t offset, std::int64_t blocks) {
  static cuda::Prebuilt kernel("dropout/mask", "dropout_mask");
  const Call call(x);
  View model = call.view("x", x);
  const std::int64_t size = count(model);
  const int per_vector = model.dtype == DType::float32 ? 4 : 8;
  require(call.context().device != kCpu && size > 0 && size <= INT32_MAX && size % per_vector == 0 && blocks > 0,
          "x must be on a GPU, and hold whole vectors of 16 bytes with fewer than 2^31 elements");
  model.dtype = DType::uint8;
  Tensor mask = call.empty(model);
  const DropoutMask p{.mask = mask.data_ptr(),
                      .vectors = static_cast<std::uint32_t>(size / per_vector),
                      .keep_below = cuda::first_dropped(static_cast<float>(keep)),
                      .seed = static_cast<std::uint64_t>(seed),
                      .first_draw = static_cast<std::uint64_t>(offset) / 4};
  kernel.launch(DType::float32, per_vector / 8, {{cuda::blocks_for(blocks, 1)}, {DropoutMask::kBlock}}, p,
                call.context());
  count_launch(Kernel::dropout_mask);
  return mask;
}

template <class Library>
void implement(Library& library) {
  library.impl("dropout_mask", boxed<dropout_mask>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
