#include "torch/platform.hpp"

#include <memory>

#include "driver/library.hpp"

#if !defined(_WIN32)
#include <sys/mman.h>
#endif

namespace epifuse::binding {

void* torch_cuda_symbol(const char* name) { return symbol_in(loaded_library("torch_cuda"), name); }

int* torch_log_level() noexcept {
#if defined(_WIN32)
  constexpr const char* kName = "?FLAGS_caffe2_log_level@@3HA";
#else
  constexpr const char* kName = "FLAGS_caffe2_log_level";
#endif
  static void* const level = symbol_in(loaded_library("c10"), kName);
  return static_cast<int*>(level);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace epifuse::binding
