#include "nvrtc/driver.hpp"

#include <mutex>

#include "nvrtc/compiler.hpp"
#include "nvrtc/library.hpp"

namespace epifuse::nvrtc {
namespace {

const Library& driver() {
  static const Library library(binding::kDriverLibrary);
  return library;
}

void check(int status, const char* doing) {
  if (status == 0) return;
  const char* text = "an unknown error";
  driver().call("cuGetErrorString", status, &text);
  refuse(Code::device_error, "CUDA failed while %s: %s", doing, text);
}

// A thread has no context until its first call of the runtime, which PyTorch's allocator may not have made.
void ensure_context(int device) {
  static const auto current = driver().function<void**>("cuCtxGetCurrent");
  void* context = nullptr;
  current(&context);
  if (context != nullptr) return;
  check(driver().call("cuDevicePrimaryCtxRetain", &context, device), "opening the device");
  check(driver().call("cuCtxSetCurrent", context), "binding the device to this thread");
}

int capability_of(int device) {
  constexpr int kMajor = 75, kMinor = 76;  // CUdevice_attribute
  int major = 0, minor = 0;
  check(driver().call("cuDeviceGetAttribute", &major, kMajor, device), "asking for the capability");
  check(driver().call("cuDeviceGetAttribute", &minor, kMinor, device), "asking for the capability");
  return 10 * major + minor;
}

}  // namespace

void* function_of(const std::string& source, int device) {
  struct Loaded {
    std::mutex loading;
    void* function = nullptr;
  };
  static std::mutex looking;
  static std::map<std::pair<int, std::string>, Loaded> known;
  Loaded& loaded = [&]() -> Loaded& {
    const std::scoped_lock lock(looking);
    return known[{device, source}];
  }();
  const std::scoped_lock lock(loaded.loading);
  if (loaded.function != nullptr) return loaded.function;
  const std::string binary = binary_of(source, capability_of(device));
  ensure_context(device);
  void* module = nullptr;
  check(driver().call("cuModuleLoadData", &module, binary.c_str()), "loading a generated kernel");
  check(driver().call("cuModuleGetFunction", &loaded.function, module, program::kKernelName),
        "finding a generated kernel");
  return loaded.function;
}

void launch(void* function, const program::Kernel& kernel, void** arguments, int device, void* stream) {
  using Size = unsigned;
  static const auto start =
      driver().function<void*, Size, Size, Size, Size, Size, Size, Size, void*, void**, void**>("cuLaunchKernel");
  ensure_context(device);
  check(start(function, kernel.blocks, 1, 1, kernel.lanes, kernel.teams, 1, 0, stream, arguments, nullptr),
        "launching a generated kernel");
}

}  // namespace epifuse::nvrtc
