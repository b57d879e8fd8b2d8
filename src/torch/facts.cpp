// What Python asks of the library outside any operator, through ctypes.
#include <utility>

#include "core/launches.hpp"
#include "torch/platform.hpp"
#include "torch/route.hpp"

using namespace epifuse;

EPIFUSE_EXPORT int epifuse_activation(const char* name) { return static_cast<int>(activation(name)); }

EPIFUSE_EXPORT const char* epifuse_architectures() { return EPIFUSE_ARCHITECTURES; }

EPIFUSE_EXPORT int epifuse_tilings() { return gemm::kTilings.size(); }

// Null past the last kernel.
EPIFUSE_EXPORT const char* epifuse_kernel_name(unsigned kernel) {
  return kernel < kKernelNames.size() ? kKernelNames[kernel] : nullptr;
}

EPIFUSE_EXPORT std::int64_t epifuse_launches(unsigned kernel) {
  return kernel < launch_counts.size() ? launch_counts[kernel].load() : 0;
}

EPIFUSE_EXPORT unsigned epifuse_take_recent_kernels() { return std::exchange(recent_kernels, 0); }

// Why no kernel can run on the current CUDA device, or null.
EPIFUSE_EXPORT const char* epifuse_device_problem(int device) {
  thread_local Status status;
  status = answer([&] { gpu_of({.device = device}); });
  return status.ok() ? nullptr : status.message();
}

// Why a GPU of this capability cannot take the hopper route, or null.
EPIFUSE_EXPORT const char* epifuse_hopper_obstacle(int capability) {
  return gemm::obstacle(Gpu{.capability = capability});
}

EPIFUSE_EXPORT const char* epifuse_last_obstacle() { return binding::last_obstacle; }
