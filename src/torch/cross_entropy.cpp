#include "kernels/loss/cross_entropy.hpp"

#include "core/launches.hpp"
#include "driver/prebuilt.hpp"
#include "torch/eager.hpp"

namespace epifuse::binding {
namespace {

using cuda::CrossEntropy;

CrossEntropy parameters_for(const Call& call, const Tensor& logits, const Tensor& targets) {
  const View x = call.view("logits", logits);
  require_floats({"logits", x}, 2);
  require(
      logits.is_cuda() && size_of(x.dtype) == 2 && logits.is_contiguous() && aligned(x.data, 2 * CrossEntropy::kVector),
      "logits must be on a GPU, in 16 bits, contiguous and aligned");
  require(x.shape[0] > 0 && x.shape[1] >= CrossEntropy::kLeastClasses && x.shape[1] <= INT32_MAX / 2,
          "logits must have a row, and from %d to 2^30 classes", CrossEntropy::kLeastClasses);
  const View given = call.view("targets", targets);
  require_shape({"targets", given}, DType::int64, {x.shape[0]});
  require(targets.is_contiguous(), "targets must be contiguous");
  return {.logits = x.data, .targets = static_cast<std::int64_t*>(given.data), .width = static_cast<int>(x.shape[1])};
}

void launch(cuda::Prebuilt& kernel, const Call& call, const Tensor& logits, const CrossEntropy& p) {
  const cuda::Geometry geometry{{cuda::blocks_for(logits.size(0), 1)}, {CrossEntropy::kBlock}};
  kernel.launch(call.view("logits", logits).dtype, 0, geometry, p, call.context());
}

// `picked`, `classes` and `statistics`, and then with `copies` a copy of the logits.
Tensors pick_log_probabilities(const Tensor& logits, const Tensor& targets, std::int64_t ignored, bool copies) {
  static cuda::Prebuilt kernel("loss/cross_entropy", "cross_entropy");
  const Call call(logits);
  CrossEntropy p = parameters_for(call, logits, targets);
  const std::int64_t rows = logits.size(0);
  Tensors results{call.empty(DType::float32, std::array<std::int64_t, 2>{rows, 1}),
                  call.empty(call.view("targets", targets)),
                  call.empty(DType::float32, std::array<std::int64_t, 2>{rows, 2})};
  p.picked = static_cast<float*>(results[0].data_ptr());
  p.classes = static_cast<std::int64_t*>(results[1].data_ptr());
  p.statistics = static_cast<float*>(results[2].data_ptr());
  p.ignored = ignored;
  if (copies) p.out = results.emplace_back(call.empty(call.view("logits", logits))).data_ptr();
  launch(kernel, call, logits, p);
  count_launch(Kernel::cross_entropy);
  return results;
}

// With `spends`, the result takes the place of the logits.
Tensor pick_log_probabilities_backward(const Tensor& grad, const Tensor& logits, const Tensor& targets,
                                       const Tensor& statistics, bool spends) {
  static cuda::Prebuilt kernel("loss/cross_entropy", "cross_entropy_backward");
  const Call call(logits);
  CrossEntropy p = parameters_for(call, logits, targets);
  require_shape({"grad", call.view("grad", grad)}, DType::float32, {logits.size(0), 1});
  require_shape({"statistics", call.view("statistics", statistics)}, DType::float32, {logits.size(0), 2});
  const Tensor dense_grad = call.contiguous(grad), dense_statistics = call.contiguous(statistics);
  Tensor result = spends ? eager::alias(logits) : call.empty(call.view("logits", logits));
  p.picked = static_cast<float*>(dense_grad.data_ptr());
  p.statistics = static_cast<float*>(dense_statistics.data_ptr());
  p.out = result.data_ptr();
  launch(kernel, call, logits, p);
  count_launch(Kernel::cross_entropy_backward);
  return result;
}

template <class Library>
void implement(Library& library) {
  library.impl("pick_log_probabilities", boxed<pick_log_probabilities>);
  library.impl("pick_log_probabilities_backward", boxed<pick_log_probabilities_backward>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
