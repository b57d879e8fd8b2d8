#include "codegen/nvrtc.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "codegen/kernel.hpp"
#include "core/cache.hpp"
#include "core/device.hpp"
#include "core/errors.hpp"
#include "core/launches.hpp"
#include "driver/driver.hpp"

namespace epifuse::nvrtc {
namespace {

std::mutex configuring;
std::shared_ptr<const Library> configured;

std::string compile(const Library& library, const std::string& source, int capability) {
  int count = 0;
  library.call("nvrtcGetNumSupportedArchs", &count);
  std::vector<int> known(count);
  library.call("nvrtcGetSupportedArchs", known.data());
  const bool is_known = std::ranges::find(known, capability) != known.end();
  std::erase_if(known, [&](int each) { return each > capability; });
  require(!known.empty(), "NVRTC cannot compile for capability %d", capability);
  const std::string target = (is_known ? "-arch=sm_" : "-arch=compute_") + std::to_string(known.back());
  const std::array options = {target.c_str(), "--fmad=false", "-std=c++17"};

  void* program = nullptr;
  library.call("nvrtcCreateProgram", &program, source.c_str(), "generated.cu", 0, nullptr, nullptr);
  const auto fetch = [&](const std::string& getter) {
    std::size_t size = 0;
    library.call((getter + "Size").c_str(), program, &size);
    std::string bytes(size, '\0');
    library.call(getter.c_str(), program, bytes.data());
    return bytes;
  };
  const bool failed =
      library.call("nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data()) != 0;
  std::string result = fetch(failed ? "nvrtcGetProgramLog" : is_known ? "nvrtcGetCUBIN" : "nvrtcGetPTX");
  library.call("nvrtcDestroyProgram", &program);
  require(!failed, "NVRTC failed: %s", result.c_str());
  ++compilations;
  return result;
}

}  // namespace

void configure(const std::filesystem::path& library) {
  auto compiler = std::make_shared<const Library>(library);
  const std::scoped_lock lock(configuring);
  configured = std::move(compiler);
}

std::string binary_of(const std::string& source, int capability) {
  const auto compiler = [] {
    const std::scoped_lock lock(configuring);
    return configured;
  }();
  require(compiler != nullptr, "NVRTC is not loaded");
  int major = 0, minor = 0;
  compiler->call("nvrtcVersion", &major, &minor);
  const std::string key = "NVRTC " + std::to_string(major) + "." + std::to_string(minor) + ", capability " +
                          std::to_string(capability) + "\n" + source;
  if (auto cached = read_cached(key)) return *std::move(cached);
  std::string binary = compile(*compiler, source, capability);
  write_cached(key, binary);
  return binary;
}

void* kernel_of(const std::string& source, int device) {
  struct Loaded {
    std::mutex loading;
    void* kernel = nullptr;
  };
  static std::mutex looking;
  static std::map<std::pair<int, std::string>, Loaded> known;
  const Context context{.device = device};
  const int capability = gpu_of(context).capability;
  Loaded& loaded = [&]() -> Loaded& {
    const std::scoped_lock lock(looking);
    return known[{capability, source}];
  }();
  const std::scoped_lock lock(loaded.loading);
  if (loaded.kernel != nullptr) return loaded.kernel;
  const std::string binary = binary_of(source, capability);
  cuda::enter(context);
  return loaded.kernel = cuda::kernel_in(cuda::load(binary.c_str()), program::name_in(source));
}

}  // namespace epifuse::nvrtc
