#include "torch/call.hpp"

namespace epifuse::binding {
namespace {

Tensor contiguous(const Tensor& x) {
  require(!x.is_contiguous(), "x is contiguous already");
  return Call(x).contiguous(x);
}

template <class Library>
void implement(Library& library) {
  library.impl("contiguous", boxed<contiguous>);
}

}  // namespace

EPIFUSE_IMPLEMENT(implement)

}  // namespace epifuse::binding
