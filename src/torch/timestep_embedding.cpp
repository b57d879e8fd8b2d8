#include "torch/call.hpp"

namespace epifuse::binding {
namespace {

Tensor timestep_embedding(const Tensor& t, std::int64_t dim, bool flip_sin_to_cos, double shift, double scale,
                          double max_period, ScalarType dtype) {
  const Call call(t);
  const View times = call.view("t", t);
  require(dim >= 0, "dim is %lld, but must not be negative", static_cast<long long>(dim));
  Tensor out = call.empty(dtype_of("dtype", dtype), std::array{times.shape[0], dim});
  call.run(TimestepEmbedding{times, call.view("out", out), flip_sin_to_cos, shift, scale, max_period});
  return out;
}

template <class Library>
void implement(Library& library) {
  library.impl("timestep_embedding", boxed<timestep_embedding>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
