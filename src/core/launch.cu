#include <atomic>

#include "core/launch.cuh"

namespace epifuse::cuda {
namespace {

__global__ void nothing() {}

void require_support(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  refuse(Code::unsupported, "the CUDA %d.%d kernels cannot run on this GPU and driver: %s", CUDART_VERSION / 1000,
         CUDART_VERSION % 1000 / 10, cudaGetErrorString(error));
}

}  // namespace

void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  refuse(Code::device_error, "CUDA failed while %s: %s", doing, cudaGetErrorString(error));
}

void enter(const Context& context) {
  int current = 0;
  check(cudaGetDevice(&current), "asking for the current device");
  require(current == context.device, "context.device is %d, but the current device is %d", context.device, current);
  thread_local bool has_context = false;
  if (!has_context) check(cudaSetDevice(current), "binding the device to this thread");
  has_context = true;
}

Gpu describe(int device) {
  require(device >= 0 && device < kMaxDevices, "context.device is %d, but must be kCpu or 0 to %d", device,
          kMaxDevices - 1);
  // Two threads may both fill an entry, with the same value.
  static std::atomic<std::uint32_t> known[kMaxDevices];
  std::uint32_t entry = known[device].load(std::memory_order_relaxed);
  if (entry == 0) {
    int major = 0, minor = 0, processors = 0;
    require_support(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    require_support(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
    require_support(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
    enter({.device = device});
    cudaFuncAttributes attributes{};
    require_support(cudaFuncGetAttributes(&attributes, nothing));  // fails if the build has no code for this GPU
    entry = (10 * major + minor) << 16 | processors;
    known[device].store(entry, std::memory_order_relaxed);
  }
  return {static_cast<int>(entry >> 16), static_cast<int>(entry & 0xffffU)};
}

}  // namespace epifuse::cuda
