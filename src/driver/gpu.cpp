#include "core/device.hpp"
#include "driver/prebuilt.hpp"

namespace epifuse {
namespace {

constexpr int kMaxDevices = 64;

void require_driver() {
  constexpr int kNeeded = EPIFUSE_CUDA_MAJOR;
  int version = 0;
  cuda::check(cuda::driver().call("cuInit", 0U), "starting the driver", Code::unsupported);
  cuda::driver().call("cuDriverGetVersion", &version);
  if (version < 1000 * kNeeded) {
    refuse(Code::unsupported, "its kernels need a driver for CUDA %d, and this one is for CUDA %d.%d", kNeeded,
           version / 1000, version % 1000 / 10);
  }
}

Gpu describe(int device) {
  constexpr int kProcessors = 16, kMajor = 75, kMinor = 76;  // CUdevice_attribute
  const auto attribute = [&](int which) {
    int value = 0;
    cuda::check(cuda::driver().call("cuDeviceGetAttribute", &value, which, device), "asking about the GPU",
                Code::unsupported);
    return value;
  };
  if (cuda::images().empty()) refuse(Code::unsupported, "this build has no CUDA kernels");
  require_driver();
  const Gpu gpu{10 * attribute(kMajor) + attribute(kMinor), attribute(kProcessors)};
  static cuda::Prebuilt smallest("core/column_sums", "column_sums");  // shows whether there is code for this GPU
  smallest.ready(DType::float32, 0, 0, {.device = device});
  return gpu;
}

}  // namespace

Gpu gpu_of(const Context& context) {
  if (context.device == kCpu) return {};
  require(context.device >= 0 && context.device < kMaxDevices, "context.device is %d, but must be kCpu or 0 to %d",
          context.device, kMaxDevices - 1);
  // Two threads may both fill an entry, with the same value.
  static std::atomic<std::uint32_t> known[kMaxDevices];
  std::uint32_t entry = known[context.device].load(std::memory_order_relaxed);
  if (entry == 0) {
    const Gpu gpu = describe(context.device);
    known[context.device] = entry = gpu.capability << 16 | gpu.processors;
  }
  return {static_cast<int>(entry >> 16), static_cast<int>(entry & 0xffffU)};
}

}  // namespace epifuse
