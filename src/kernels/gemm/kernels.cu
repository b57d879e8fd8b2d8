// The GEMM's kernels for one loop and one job. A variant is an index among that loop's tilings.
// Compiled with EPIFUSE_HOPPER or EPIFUSE_AMPERE, and with EPIFUSE_MODE unless it goes backward.
#include "kernels/gemm/backward.cuh"
#include "kernels/gemm/forward.cuh"

#if defined(EPIFUSE_HOPPER)
#include "kernels/gemm/hopper.cuh"
#else
#include "kernels/gemm/ampere.cuh"
#endif

namespace epifuse::gemm {

#if defined(EPIFUSE_HOPPER)
#define EPIFUSE_GEMM(name, variant, ...)                                           \
  using Job_##name##variant = __VA_ARGS__;                                         \
  EPIFUSE_KERNEL(hopper_##name, variant, Job_##name##variant,                      \
                 __cluster_dims__(2, 1, 1) __launch_bounds__(kHopperThreads, 1)) { \
    run_on_hopper(p);                                                              \
  }
template <int kIndex, bool kBackward>
using MainLoop = Hopper<kIndex, kBackward>;
#else
// An architecture gets only the tilings that it can run.
template <class Job>
__device__ __forceinline__ void run_if_built(const Job& job) {
  if constexpr (Job::Loop::kTiling.suits(__CUDA_ARCH__ / 10)) run_on_ampere(job);
}

#define EPIFUSE_GEMM(name, variant, ...)                                                                       \
  using Job_##name##variant = __VA_ARGS__;                                                                     \
  EPIFUSE_KERNEL(ampere_##name, variant, Job_##name##variant,                                                  \
                 __launch_bounds__(Job_##name##variant::Loop::kThreads, Job_##name##variant::Loop::kBlocks)) { \
    run_if_built(p);                                                                                           \
  }
template <int kIndex, bool kBackward>
using MainLoop = Ampere<kIndex, kBackward>;
#endif

#if defined(EPIFUSE_MODE)
#define EPIFUSE_FORWARD(variant) EPIFUSE_GEMM(linear, variant, Forward<MainLoop<variant, false>, Mode::EPIFUSE_MODE>)
static_assert(kTilings.size() == 8 && kWarpTilings.size() == 8);
EPIFUSE_VARIANTS_8(EPIFUSE_FORWARD)
#else
#define EPIFUSE_BACKWARD(variant)                                           \
  EPIFUSE_GEMM(backward, variant, Backward<MainLoop<variant, true>, false>) \
  EPIFUSE_GEMM(gated_backward, variant, Backward<MainLoop<variant, true>, true>)
EPIFUSE_BACKWARD(0)
#if defined(EPIFUSE_AMPERE)
static_assert(kBackwardWarpTilings.size() == 3);
EPIFUSE_BACKWARD(1)
EPIFUSE_BACKWARD(2)
#endif
#endif

}  // namespace epifuse::gemm
