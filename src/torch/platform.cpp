#include "torch/platform.hpp"

#include <memory>

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/mman.h>
#endif

namespace epifuse::binding {

#if defined(_WIN32)
void* open_library(const std::filesystem::path& path) { return LoadLibraryW(path.c_str()); }

void* symbol_in(void* library, const char* name) {
  return library == nullptr ? nullptr : reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

void* torch_cuda_symbol(const char* name) { return symbol_in(GetModuleHandleA("torch_cuda.dll"), name); }
#else
void* open_library(const std::filesystem::path& path) { return dlopen(path.c_str(), RTLD_LAZY); }

void* symbol_in(void* library, const char* name) { return library == nullptr ? nullptr : dlsym(library, name); }

void* torch_cuda_symbol(const char* name) {
  return symbol_in(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), name);
}
#endif

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace epifuse::binding
