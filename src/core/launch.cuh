// Launching a kernel, with errors turned into refusals.
#pragma once

#include <cuda_runtime.h>

#include "core/device.hpp"
#include "core/errors.hpp"

namespace epifuse::cuda {

inline constexpr int kMaxDevices = 64;
inline constexpr unsigned kAllLanes = 0xffffffffU;

void check(cudaError_t error, const char* doing);

// Gives this thread a context if it has none, and refuses if the call's device is not the current one.
void enter(const Context& context);

// With `early`, the kernel may start while the one before it ends, and must wait for that one itself.
template <class Parameters>
void launch(void (*kernel)(Parameters), const Context& context, dim3 grid, dim3 block, const Parameters& parameters,
            std::size_t shared_bytes = 0, bool early = false) {
  enter(context);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream, &overlap, early ? 1U : 0U};
  void* arguments[] = {const_cast<Parameters*>(&parameters)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments), "launching a kernel");
}

// One block for every `per_block` items.
inline dim3 blocks_for(std::int64_t items, int per_block) {
  const std::int64_t blocks = (items + per_block - 1) / per_block;
  require(blocks <= INT32_MAX, "the call is too large: it needs more than 2^31 blocks");
  return {static_cast<unsigned>(blocks)};
}

}  // namespace epifuse::cuda
