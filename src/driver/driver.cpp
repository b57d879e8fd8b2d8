#include "driver/driver.hpp"

#include <memory>

namespace epifuse::cuda {
namespace {

#if defined(_WIN32)
constexpr const char* kDriver = "nvcuda.dll";
#else
constexpr const char* kDriver = "libcuda.so.1";
#endif

// CUlaunchAttribute, as CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
struct EarlyStart {
  int id = 6;
  alignas(8) int value[16] = {1};
};

// CUlaunchConfig.
struct Launch {
  unsigned blocks[3], threads[3], shared_bytes;
  void* stream;
  const EarlyStart* attributes;
  unsigned attribute_count;
};

}  // namespace

const Library& driver() {
  static const Library library(kDriver);
  return library;
}

void check(int status, const char* doing, Code code) {
  if (status == 0) return;
  const char* text = nullptr;
  driver().call("cuGetErrorString", status, &text);
  refuse(code, "CUDA failed while %s: %s", doing, text != nullptr ? text : "an unknown error");
}

void enter(const Context& context) {
  static const auto get_context = driver().function<void**>("cuCtxGetCurrent");
  static const auto get_device = driver().function<int*>("cuCtxGetDevice");
  void* bound = nullptr;
  check(get_context(&bound), "asking for the current context");
  // A thread has none until its first call of the runtime, which PyTorch's allocator may not have made.
  if (bound == nullptr) {
    void* primary = nullptr;
    check(driver().call("cuDevicePrimaryCtxRetain", &primary, context.device), "opening the device");
    check(driver().call("cuCtxSetCurrent", primary), "binding the device to this thread");
  } else {
    int current = context.device;
    check(get_device(&current), "asking for the current device");
    require(current == context.device, "context.device is %d, but the current device is %d", context.device, current);
  }
}

void* load(const void* image) {
  void* loaded = nullptr;
  check(driver().call("cuLibraryLoadData", &loaded, image, nullptr, nullptr, 0U, nullptr, nullptr, 0U),
        "loading our kernels", Code::unsupported);
  return loaded;
}

void* kernel_in(void* loaded, const std::string& name) {
  void* kernel = nullptr;
  check(driver().call("cuLibraryGetKernel", &kernel, loaded, name.c_str()), "looking for our code for this GPU",
        Code::unsupported);
  return kernel;
}

void launch(void* kernel, const Geometry& geometry, void** arguments, const Context& context) {
  static const auto start = driver().function<const Launch*, void*, void**, void**>("cuLaunchKernelEx");
  const auto& [blocks, threads, shared_bytes, early] = geometry;
  const EarlyStart attribute;
  const Launch config{.blocks = {blocks.x, blocks.y, 1},
                      .threads = {threads.x, threads.y, 1},
                      .shared_bytes = static_cast<unsigned>(shared_bytes),
                      .stream = context.stream,
                      .attributes = &attribute,
                      .attribute_count = early ? 1U : 0U};
  enter(context);
  check(start(&config, kernel, arguments, nullptr), "launching a kernel");
}

bool is_capturing(const Context& context) {
  static const auto ask = driver().function<void*, int*>("cuStreamIsCapturing");
  int state = 0;
  enter(context);
  return ask(context.stream, &state) != 0 || state != 0;
}

float milliseconds_of(const std::function<void()>& work, const Context& context) {
  const auto mark = [&] {
    void* handle = nullptr;
    check(driver().call("cuEventCreate", &handle, 0U), "making an event");
    std::shared_ptr<void> event(handle, [](void* done) { driver().call("cuEventDestroy_v2", done); });
    check(driver().call("cuEventRecord", handle, context.stream), "recording an event");
    return event;
  };
  const auto start = mark();
  work();
  const auto end = mark();
  float time = 0;
  check(driver().call("cuEventSynchronize", end.get()), "waiting for a trial");
  check(driver().call("cuEventElapsedTime", &time, start.get(), end.get()), "timing a trial");
  return time;
}

}  // namespace epifuse::cuda
