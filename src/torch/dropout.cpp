#include "core/launches.hpp"
#include "driver/prebuilt.hpp"
#include "dropout/mask.hpp"
#include "torch/call.hpp"

namespace epifuse::binding {
namespace {

using cuda::DropoutMask;

Tensor dropout_mask(const Tensor& x, double keep, std::int64_t seed, std::int64_t offset, std::int64_t threads) {
  static cuda::Prebuilt kernel("dropout/mask", "dropout_mask");
  const Call call(x);
  View model = call.view("x", x);
  const std::int64_t size = count(model);
  const auto per_vector = static_cast<std::uint32_t>(4 / size_of(model.dtype));
  require(call.context().device != kCpu && size > 0 && size <= INT32_MAX && size % 4 == 0 && threads > 0,
          "x must be on a GPU, and hold a multiple of 4 elements that is below 2^31");
  model.dtype = DType::uint8;
  Tensor mask = call.empty(model);
  const DropoutMask p{.mask = static_cast<std::uint32_t*>(mask.data_ptr()),
                      .quads = static_cast<std::uint32_t>(size / 4),
                      .quads_per_vector = per_vector,
                      .eagers_threads = static_cast<std::uint32_t>(threads),
                      .seed = static_cast<std::uint64_t>(seed),
                      .first_draw = static_cast<std::uint64_t>(offset) / 4,
                      .keep = static_cast<float>(keep)};
  kernel.launch(DType::float32, 0, {{cuda::blocks_for(p.quads, DropoutMask::kBlock)}, {DropoutMask::kBlock}}, p,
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
