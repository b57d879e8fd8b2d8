#include "driver/prebuilt.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/views.hpp"

namespace epifuse::cuda {
namespace {

void* loaded_image(const std::string& file, DType dtype) {
  const auto all = images();
  const auto found =
      std::ranges::find_if(all, [&](const Image& each) { return each.file == file && each.dtype == dtype; });
  if (found == all.end()) refuse(Code::unsupported, "this build has no %s for %s", file.c_str(), name_of(dtype));
  static std::mutex loading;
  static std::map<const void*, void*> known;
  const std::scoped_lock lock(loading);
  void*& loaded = known[found->bytes];
  return loaded = loaded != nullptr ? loaded : load(found->bytes);
}

}  // namespace

void* Prebuilt::ready(DType dtype, int variant, int shared_bytes, const Context& context) {
  constexpr int kMostDynamicSharedBytes = 8;  // CUfunction_attribute
  Entry& entry = entries_[static_cast<int>(dtype)][variant];
  const std::uint64_t device = std::uint64_t{1} << context.device;
  if ((entry.devices & device) != 0) return entry.kernel;
  // Two threads may both get here, and do the same.
  enter(context);
  void* kernel = kernel_in(loaded_image(file_, dtype),
                           std::string("epifuse_").append(name_).append("_").append(std::to_string(variant)));
  void* function = nullptr;
  check(driver().call("cuKernelGetFunction", &function, kernel), "loading our code for this GPU", Code::unsupported);
  if (shared_bytes > 0) {
    check(driver().call("cuKernelSetAttribute", kMostDynamicSharedBytes, shared_bytes, kernel, context.device),
          "reserving shared memory");
  }
  entry.kernel = kernel;
  entry.devices |= device;
  return kernel;
}

}  // namespace epifuse::cuda
