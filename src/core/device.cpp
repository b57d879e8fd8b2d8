#include "core/device.hpp"

#include "core/errors.hpp"

namespace epifuse {

Gpu gpu_of(const Context& context) {
  if (context.device == kCpu) return {};
  if constexpr (kHasCuda) {
    return cuda::describe(context.device);
  } else {
    refuse(Code::unsupported, "this build has no CUDA kernels, because no nvcc was found or CUDA was switched off");
  }
}

}  // namespace epifuse
